#include "tests/indexer/virtual_fleet.hpp"

namespace kvatlas::test {

void VirtualFleet::Worker::announce(const std::function<void(EventSink&)>& play) const {
  EventBatch events;
  play(events);
  announcer->apply(events);
}

VirtualFleet::Replica::Replica(VirtualFleet& fleet, const SyncOptions& options, const CatalogLimits& limits)
    : catalog(limits),
      sync(catalog, options, fleet.replicas_started_,
           [&fleet, own = fleet.replicas_started_](wire::Epoch epoch, std::string request) {
             fleet.ask(own, epoch, std::move(request));
           }) {}

VirtualFleet::Worker& VirtualFleet::start_worker(const std::string& id, std::uint32_t block_size) {
  Worker& worker = workers.emplace_back(Worker{{.model = "m", .worker = id}, wire::Epoch{mix(workers.size())}});
  worker.announcer = std::make_unique<Announcer>(worker.key, SourceInfo{.block_size = block_size}, worker.epoch, false,
                                                 [this](const std::string& message) {
                                                   for (const auto& [to, replica] : replicas)
                                                     send_to_replica(to, message);
                                                 });
  worker.announcer->set_max_message_bytes(max_message_bytes);
  worker.announcer->tick(now);
  return worker;
}

VirtualFleet::Replica& VirtualFleet::start_replica(const SyncOptions& options, const CatalogLimits& limits) {
  return replicas.try_emplace(++replicas_started_, *this, options, limits).first->second;
}

void VirtualFleet::stop_replica(const Replica& replica) {
  std::erase_if(replicas, [&](const auto& entry) { return &entry.second == &replica; });
}

void VirtualFleet::send(std::string message, const std::function<void(const std::string&)>& deliver) {
  if (!broker_up) return;
  for (const Duration delay : network(message)) in_flight_.emplace(now + delay, [=] { deliver(message); });
}

void VirtualFleet::send_to_replica(int replica, std::string message) {
  send(std::move(message), [this, replica](const std::string& bytes) {
    const auto found = replicas.find(replica);
    if (found == replicas.end()) return;
    found->second.sync.receive(bytes, now);
    if (on_delivery) on_delivery(found->second);
  });
}

void VirtualFleet::ask(int replica, wire::Epoch epoch, std::string request) {
  ++requests;
  send(std::move(request), [=, this](const std::string& bytes) {
    for (const Worker& worker : workers) {
      if (worker.epoch != epoch || !worker.announcer || worker.paused || !worker.answers) continue;
      send_to_replica(replica, worker.announcer->answer(bytes, now).value());
    }
  });
}

void VirtualFleet::run_for(Duration duration) {
  const Time end = now + duration;
  while (true) {
    const bool arrival = !in_flight_.empty() && in_flight_.begin()->first <= next_tick_;
    now = std::min(end, arrival ? in_flight_.begin()->first : next_tick_);
    if (now == end) return;
    if (arrival) {
      in_flight_.extract(in_flight_.begin()).mapped()();
      continue;
    }
    next_tick_ = now + std::chrono::milliseconds(20);
    for (const Worker& worker : workers) {
      if (worker.announcer && !worker.paused) worker.announcer->tick(now);
    }
    for (auto& [number, replica] : replicas) replica.sync.tick(now, broker_up);
  }
}

}  // namespace kvatlas::test
