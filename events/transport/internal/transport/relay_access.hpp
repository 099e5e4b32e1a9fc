// What the relay needs of its Publisher, beyond the public interface, to learn a warm cache. Both calls are
// thread-safe.
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include "events/learning/prompt_report.hpp"
#include "events/resolver.hpp"

namespace kvatlas {

struct RelayAccess {
  /// From now on, heartbeats ask routers to report their prompts, and `listener` gets the reports.
  static void listen_for_prompts(Publisher& publisher, PromptListener listener);
  /// Runs `change` on the mirror, after every earlier event, and announces what it changed.
  static void edit_mirror(Publisher& publisher, const std::function<void(Resolver&)>& change);
};

}  // namespace kvatlas
