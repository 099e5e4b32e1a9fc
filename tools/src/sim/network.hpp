// The links between the simulated workers, over which they carry out the routers' orders to fetch.
//
// Each worker sends one fetch at a time and receives one at a time, in the order of arrival, at the link's full rate.
#pragma once

#include <map>

#include "engine.hpp"

namespace kvatlas::sim {

class Network {
 public:
  /// A fetch that has ended.
  struct Delivery {
    std::uint64_t order = 0;
    std::size_t worker = 0;
    /// The prefix as far as it has arrived.
    std::vector<LocalHash> blocks;
    FetchResult result;
  };

  Network(const Settings& settings, const std::deque<Engine>& engines)
      : settings_(settings), engines_(engines), sending_until_(settings.workers), receiving_until_(settings.workers) {}

  /// A source's address is its worker's number.
  void start(std::size_t worker, std::uint64_t id, FetchOrder order, Time now);

  /// When take() is next due; nothing while no fetch is under way.
  std::optional<Time> due() const {
    return under_way_.empty() ? std::nullopt : std::optional(under_way_.begin()->first);
  }
  Delivery take() { return std::move(under_way_.extract(under_way_.begin()).mapped()); }

 private:
  const Settings& settings_;
  const std::deque<Engine>& engines_;
  std::vector<Time> sending_until_;
  std::vector<Time> receiving_until_;
  std::multimap<Time, Delivery> under_way_;
};

}  // namespace kvatlas::sim
