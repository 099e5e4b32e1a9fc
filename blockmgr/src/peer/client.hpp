// Fetches one rank's part of some blocks from the same rank of a peer, over connections that it keeps. It is
// thread-safe.
#pragma once

#include "server.hpp"

namespace kvatlas::blockmgr::peer {

class Client {
 public:
  static constexpr std::size_t max_threads = 64;
  static constexpr std::size_t max_waiting_orders = 8192;
  /// Beyond this, the one that has been idle for longest is closed.
  static constexpr std::size_t max_idle_connections = 128;

  /// `self` must outlive it. Its destructor waits for the orders that it has taken.
  Client(const Self& self, std::uint32_t rank) : self_(self), rank_(rank) {}

  /// As TierStorage::copy(). No block is written after `deadline`, or after `done` has been called.
  void fetch(CopyOrder order, Time deadline, std::function<void(CopyResult)> done);

 private:
  struct Line {
    std::string address;
    std::unique_ptr<Stream> stream;
    std::string nixl_peer;
  };

  CopyResult carry_out(const CopyOrder& order, Time deadline);
  FetchOutcome ask_at(const Endpoint& source, std::span<const BlockCopy> blocks, Time deadline,
                      std::vector<Seal>& seals);
  /// Its stream is null if none is kept.
  Line take_idle(const std::string& address);
  void keep(Line line);

  const Self& self_;
  const std::uint32_t rank_;
  std::mutex mutex_;
  /// The most recently used is first.
  std::list<Line> idle_;
  Executor threads_{"kvatlas-fetch", max_threads, max_waiting_orders};
};

}  // namespace kvatlas::blockmgr::peer
