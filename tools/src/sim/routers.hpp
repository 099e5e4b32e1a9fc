// The simulated fleet's router replicas: the production index and selector, fed as the service feeds them. They get
// each prompt, and the events that have reached them, and nothing else.
#pragma once

#include <deque>

#include <random>

#include "routing/handover.hpp"
#include "routing/request_queue.hpp"
#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {

class Routers {
 public:
  using TakeOrder = std::function<void(std::size_t worker, std::uint64_t id, FetchOrder order)>;

  Routers(const Settings& settings, PolicyKind policy, const TakeOrder& take_order);

  /// Calls `send` when the request leaves its router, which may be within this call.
  void route(std::vector<LocalHash> hashes, std::uint32_t tokens, Time now, std::function<void(Routed)> send);
  /// Only keeps the accounts, for a request whose worker a peer's rule has chosen.
  Routed route_to(std::size_t worker, std::vector<LocalHash> hashes, std::uint32_t tokens, Time now);
  void announce(std::size_t worker, EventBatch events, Time now);

  void take_fetch_reply(std::uint64_t id, const std::optional<FetchResult>& result, Time now);
  /// From now on the worker gets no requests, and hands its conversations over. Then it stops, and lends no more.
  void drain(std::size_t worker, Time now);

  /// When advance() is next due; nothing while no request waits and no worker is being drained.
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
    Replica(const SelectorOptions& selector_options, const QueueOptions& queue_options, const Fleet& fleet)
        : selector(selector_options), queue(queue_options), handover(fleet, selector) {}

    Selector selector;
    RequestQueue queue;
    Handover handover;
  };

  std::vector<Candidate> candidates_for(const Prompt& prompt) const;
  void catch_up(Time now);
  void hand_over(Time now);
  void share_loads(Time now);

  const Settings& settings_;
  Catalog catalog_;
  Fleet fleet_{catalog_};
  std::shared_ptr<const Pool> pool_;
  std::optional<std::size_t> drained_;
  bool is_draining_ = false;
  std::deque<Replica> replicas_;
  std::mt19937_64 random_;
  Time advanced_;
  Time loads_shared_;
  std::deque<Delivery> deliveries_;
};

}  // namespace kvatlas::sim
