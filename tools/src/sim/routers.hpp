// The simulated fleet's router replicas: the production index and selector, fed as the service feeds them. They get
// each prompt, and the events that have reached them, and nothing else.
#pragma once

#include <deque>

#include <random>

#include "routing/request_queue.hpp"
#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {

class Routers {
 public:
  Routers(const Settings& settings, PolicyKind policy);

  /// Calls `send` when the request leaves its router, which may be within this call.
  void route(std::vector<LocalHash> hashes, std::uint32_t tokens, Time now, std::function<void(Routed)> send);
  /// Only keeps the accounts, for a request whose worker a peer's rule has chosen.
  Routed route_to(std::size_t worker, std::vector<LocalHash> hashes, std::uint32_t tokens, Time now);
  void announce(std::size_t worker, EventBatch events, Time now);

  /// When advance() is next due; nothing while no request waits.
  std::optional<Time> due() const;
  void advance(Time now);

  void add_figures(Outcome& outcome) const;

 private:
  struct Delivery {
    Time time;
    std::size_t worker;
    EventBatch events;
  };

  struct Replica {
    Replica(const SelectorOptions& selector_options, const QueueOptions& queue_options)
        : selector(selector_options), queue(queue_options) {}

    Selector selector;
    RequestQueue queue;
  };

  void catch_up(Time now);
  void share_loads(Time now);

  const Settings& settings_;
  Catalog catalog_;
  std::shared_ptr<const Pool> pool_;
  std::deque<Replica> replicas_;
  std::mt19937_64 random_;
  Time advanced_;
  Time loads_shared_;
  std::deque<Delivery> deliveries_;
};

}  // namespace kvatlas::sim
