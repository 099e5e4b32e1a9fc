// The real announcer, sync and index code on a simulated clock and network.
#pragma once

#include "events/announcer.hpp"
#include "indexer/sync.hpp"

namespace kvatlas::test {

class VirtualFleet {
 public:
  static constexpr Duration latency = std::chrono::milliseconds(1);

  struct Worker {
    SourceKey key;
    wire::Epoch epoch;
    std::unique_ptr<Announcer> announcer;  // null once it has stopped
    bool paused = false;
    bool answers = true;

    /// Announces the events that `play` makes.
    void announce(const std::function<void(EventSink&)>& play) const;
  };

  struct Replica {
    Replica(VirtualFleet& fleet, const SyncOptions& options, const CatalogLimits& limits);
    Catalog catalog;
    Sync sync;
  };

  /// Sees each message on its way to one receiver, and may change it. Returns the delay of each copy to deliver.
  using Network = std::function<std::vector<Duration>(std::string& message)>;
  static std::vector<Duration> perfect(std::string&) { return {latency}; }
  static std::vector<Duration> lossy(std::string&) { return {}; }

  Worker& start_worker(const std::string& id, std::uint32_t block_size = 4);
  Replica& start_replica(const SyncOptions& options = {}, const CatalogLimits& limits = {});
  void stop_replica(const Replica& replica);

  void run_for(Duration duration);
  /// When the last message that is on its way will arrive.
  Time last_arrival() const { return in_flight_.empty() ? now : in_flight_.rbegin()->first; }

  Time now;
  Network network = perfect;
  bool broker_up = true;
  std::size_t max_message_bytes = 1 << 20;
  std::size_t requests = 0;
  /// Called after each message that a replica takes.
  std::function<void(const Replica&)> on_delivery;

  std::deque<Worker> workers;
  std::map<int, Replica> replicas;

 private:
  void send(std::string message, const std::function<void(const std::string&)>& deliver);
  void send_to_replica(int replica, std::string message);
  void ask(int replica, wire::Epoch epoch, std::string request);

  std::multimap<Time, std::function<void()>> in_flight_;
  Time next_tick_;
  int replicas_started_ = 0;
};

}  // namespace kvatlas::test
