#include "tests/indexer/fault_simulation.hpp"

#include <fmt/core.h>

#include <set>

#include "tests/indexer/cache_model.hpp"
#include "tests/indexer/random_events.hpp"
#include "tests/indexer/virtual_fleet.hpp"

namespace kvatlas::test {
namespace {

using namespace std::chrono_literals;

constexpr Duration step_time = 100ms;
// A hundred round trips: more than the chunks of all snapshots of a run.
constexpr Duration transfer_time = 200 * VirtualFleet::latency;

class Simulation {
 public:
  Simulation(std::uint64_t seed, bool digests) : random_(seed), digests_(digests) {
    for (std::size_t* rate : {&drops_, &duplicates_, &delays_, &damage_}) *rate = chance(50) ? 0 : random_.below(30);
    fleet_.max_message_bytes = chance(50) ? 400 : 1 << 20;
    fleet_.network = [this](std::string& message) { return carry(message); };
    fleet_.on_delivery = [this](const VirtualFleet::Replica& replica) { check_claims(replica); };
    options_.max_concurrent_recoveries = chance(50) ? 2 : 8;
    options_.forget_after = chance(50) ? 6s : 60s;
    for (std::size_t count = 1 + random_.below(2); count > 0; --count) fleet_.start_replica(options_);
    caches_.resize(1 + random_.below(3));
    for (Cache& cache : caches_) restart(cache);
  }

  std::string run() {
    for (std::size_t steps = 10 + random_.below(110); steps > 0; --steps) {
      inject_fault();
      work();
    }
    faulty_ = false;
    fleet_.broker_up = true;
    for (const Cache& cache : caches_) cache.worker->paused = false;
    // A delay is a fault until its message has landed.
    const Time deadline = fleet_.last_arrival() + 3 * Announcer::heartbeat_interval + transfer_time;
    const bool busy = chance(50);
    while (busy && fleet_.now + step_time < deadline) work();
    fleet_.run_for(deadline - fleet_.now);
    fleet_.run_for(2 * VirtualFleet::latency);
    for (const auto& [number, replica] : fleet_.replicas) {
      for (const Cache& cache : caches_) check_equal(replica.catalog, cache);
    }
    return failure_;
  }

 private:
  struct Cache {
    VirtualFleet::Worker* worker = nullptr;
    std::uint32_t block_size = 0;
    CacheModel truth;
    std::set<std::uint64_t> digests{0};  // of every state that it has had
  };

  bool chance(std::size_t percent) { return random_.below(100) < percent; }

  void restart(Cache& cache) {
    if (cache.worker != nullptr) {
      if (chance(30)) cache.worker->announcer->goodbye();
      cache.worker->announcer.reset();
    }
    cache.truth.cleared();
    cache.block_size = chance(50) ? 4 : 8;
    cache.worker = &fleet_.start_worker(std::to_string(&cache - caches_.data()), cache.block_size);
  }

  void work() {
    for (Cache& cache : caches_) {
      if (cache.worker->paused || chance(60)) continue;
      cache.worker->announce([&](EventSink& sink) {
        EventBatch events;
        random_.play_one(events);
        events.play(sink);
        events.play(cache.truth);
      });
      cache.digests.insert(cache.truth.digest());
    }
    fleet_.run_for(step_time);
  }

  void inject_fault() {
    Cache& cache = caches_[random_.below(caches_.size())];
    if (chance(3)) restart(cache);
    if (chance(3)) cache.worker->paused = !cache.worker->paused;
    if (chance(fleet_.broker_up ? 1 : 5)) fleet_.broker_up = !fleet_.broker_up;
    if (chance(3)) overflow_ = random_.below(20);
    if (chance(1)) {
      fleet_.stop_replica(fleet_.replicas.begin()->second);
      fleet_.start_replica(options_);
    }
  }

  std::vector<Duration> carry(std::string& bytes) {
    wire::Message message;
    const bool from_publisher = wire::decode(bytes, message);
    if (from_publisher && !digests_) {
      message.proof.reset();
      bytes = wire::encode(message);
      wire::decode(bytes, message);
    }
    if (!faulty_) return {VirtualFleet::latency};
    if (overflow_ > 0) {
      --overflow_;
      return {};
    }
    // A wrong hash in a message that arrives in order: only the digest can show it.
    if (message.kind == wire::Kind::batch && message.events.size() > 8 && chance(damage_)) bytes.back() ^= 1;
    std::vector<Duration> delays(chance(drops_) ? 0 : chance(duplicates_) ? 2 : 1, VirtualFleet::latency);
    for (Duration& delay : delays) delay += (chance(delays_) ? random_.below(chance(10) ? 7000 : 300) : 0) * 1ms;
    return delays;
  }

  void fail(const Cache& cache, std::string_view what) {
    if (failure_.empty()) {
      failure_ =
          fmt::format("at {} ms, worker {} {}", fleet_.now.time_since_epoch() / 1ms, cache.worker->key.worker, what);
    }
  }

  void check_claims(const VirtualFleet::Replica& replica) {
    for (const Cache& cache : caches_) {
      const auto source = replica.catalog.find(cache.worker->key);
      if (source && source->vitals().state == SyncState::exact && !cache.digests.contains(source->counts().digest)) {
        fail(cache, "shows as exact in a state that its cache never had");
      }
    }
  }

  void check_equal(const Catalog& catalog, const Cache& cache) {
    const auto source = catalog.find(cache.worker->key);
    if (!source) return fail(cache, "is missing");
    const FeedStatus status = source->status();
    if (status.state != SyncState::exact) return fail(cache, fmt::format("is {}", to_string(status.state)));
    if (status.duplicate) return fail(cache, "is taken for two workers");
    if (source->block_size() != cache.block_size) return fail(cache, "has its old block size");
    if (source->counts().digest != cache.truth.digest()) return fail(cache, "holds other blocks than its cache");
    for (const auto& prompt : random_.prompts()) {
      Match found{source->id()};
      for (const Overlap& overlap : catalog.pool("m", "default")->match(prompt)) {
        if (overlap.source == source.get()) found = {source->id(), overlap.device, overlap.host, overlap.disk};
      }
      if (found != cache.truth.match(source->id(), prompt)) fail(cache, "has a wrong score");
    }
  }

  RandomEvents random_;
  bool digests_;
  // In percent of the messages.
  std::size_t drops_ = 0;
  std::size_t duplicates_ = 0;
  std::size_t delays_ = 0;
  std::size_t damage_ = 0;
  std::size_t overflow_ = 0;  // the publisher's queue is full for this many more messages
  bool faulty_ = true;

  SyncOptions options_;
  VirtualFleet fleet_;
  std::vector<Cache> caches_;
  std::string failure_;
};

}  // namespace

std::string simulate_faults(std::uint64_t seed, bool digests) { return Simulation(seed, digests).run(); }

}  // namespace kvatlas::test
