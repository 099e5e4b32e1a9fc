// What the relay and the block manager need of a Publisher, beyond its public interface. Every call is thread-safe.
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include "events/learning/prompt_report.hpp"

namespace kvatlas {

struct PublisherAccess {
  /// From now on, heartbeats ask routers to report their prompts, and `listener` gets the reports.
  static void listen_for_prompts(Publisher& publisher, PromptListener listener);
  /// Runs `change` on the mirror, after every earlier event, and announces what it changed.
  static void edit_mirror(Publisher& publisher, const std::function<void(Resolver&)>& change);

  /// Starts a fetch, and calls its second argument once that has ended, which must be while the publisher lives.
  using OrderTaker = std::function<void(FetchOrder, std::function<void(const FetchResult&)>)>;
  /// Announces `peer`, and passes the routers' orders to `taker`. It returns once the earlier taker is no longer in
  /// use.
  static void take_orders(Publisher& publisher, const PeerInfo& peer, OrderTaker taker);
};

}  // namespace kvatlas
