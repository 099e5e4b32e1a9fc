#include "tests/indexer/chains.hpp"
#include "tests/indexer/fault_simulation.hpp"
#include "tests/indexer/virtual_fleet.hpp"
#include "tests/support/seeds.hpp"

namespace kvatlas::test {
namespace {

using namespace std::chrono_literals;

TEST_CASE("simulation: after any faults every index equals its cache within three heartbeats") {
  check_seeds([](std::uint64_t seed) { return simulate_faults(seed); }, 500);
}

TEST_CASE("the simulation finds wrong blocks when the digest check is taken out, the same way each time") {
  std::uint64_t seed = 0;
  while (seed < 100 && simulate_faults(seed, false).find("never had") == std::string::npos) ++seed;
  REQUIRE(seed < 100);
  CHECK(simulate_faults(seed, false) == simulate_faults(seed, false));
  CHECK(simulate_faults(seed, true).empty());
}

struct OneOfEach : VirtualFleet {
  Replica* replica = &start_replica();
  Worker* worker = &start_worker("w");

  void stores(std::string_view letters, char under = 0) {
    worker->announce([&](EventSink& sink) { store(sink, letters, under); });
    run_for(10ms);
  }
  void removes(std::string_view letters) {
    worker->announce([&](EventSink& sink) { remove(sink, letters); });
    run_for(10ms);
  }
  void loses_removal(std::string_view letters) {
    network = lossy;
    removes(letters);
    network = perfect;
  }
  void restart_replica() {
    stop_replica(*replica);
    replica = &start_replica();
  }
  /// Keeps a copy of each message from now on.
  void tap(std::vector<std::string>& copies) {
    network = [&copies](std::string& message) { return perfect(copies.emplace_back(message)); };
  }
  void deliver_late(const std::vector<std::string>& copies) {
    network = perfect;
    for (const std::string& message : copies) replica->sync.receive(message, now);
  }

  std::shared_ptr<CatalogSource> source() const { return replica->catalog.find(worker->key); }
  FeedStatus status() const { return source()->status(); }
  std::uint32_t score(std::string_view letters) const {
    const auto overlaps = replica->catalog.pool("m", "default")->match(prompt_of(letters));
    return overlaps.empty() ? 0 : overlaps.front().device;
  }
};

TEST_CASE_METHOD(OneOfEach, "a restarted service gets the earlier blocks that a new store hangs from") {
  stores("AB");
  restart_replica();
  stores("C", 'B');
  CHECK(score("ABC") == 3);
  CHECK(status().state == SyncState::exact);
}

TEST_CASE_METHOD(OneOfEach, "the last event before a worker goes idle is repaired without further traffic") {
  stores("ABC");
  loses_removal("C");
  REQUIRE(score("ABC") == 3);
  run_for(1100ms);
  CHECK(score("ABC") == 2);
}

TEST_CASE_METHOD(OneOfEach, "a gap leads to one recovery, not a loop") {
  stores("ABC");
  loses_removal("C");
  for (int second = 0; second < 20; ++second) {
    stores("X", 'A');
    run_for(1s);
  }
  CHECK(status().gaps == 1);
  CHECK(status().recoveries == 1);
  CHECK(requests == 1);
}

TEST_CASE_METHOD(OneOfEach, "a snapshot keeps the place of blocks below a hole") {
  stores("ABC");
  removes("B");
  restart_replica();
  run_for(1100ms);
  CHECK(score("ABC") == 1);
  stores("B", 'A');
  CHECK(score("ABC") == 3);
  CHECK(status().recoveries == 1);
}

TEST_CASE_METHOD(OneOfEach, "a worker that never answers holds up none of six others, and says what is wrong") {
  worker->answers = false;
  for (int number = 0; number < 6; ++number) start_worker(std::to_string(number));
  for (const Worker& each : workers) each.announce([](EventSink& sink) { store(sink, "AB"); });
  restart_replica();
  run_for(1100ms);
  CHECK(replica->catalog.pool("m", "default")->match(prompt_of("AB")).size() == 6);
  CHECK(replica->sync.totals().recovering == 1);
  run_for(5s);
  CHECK(status().state == SyncState::partial);
  CHECK_THAT(status().last_error, contains("does not answer snapshot requests"));
  stores("XY");
  CHECK(replica->catalog.pool("m", "default")->match(prompt_of("XY")).size() == 1);
}

TEST_CASE_METHOD(OneOfEach, "blocks that may be stale are forgotten when no snapshot comes") {
  stores("ABC");
  worker->answers = false;
  loses_removal("C");
  run_for(1100ms);
  CHECK(status().state == SyncState::recovering);
  run_for(2100ms);
  CHECK(score("ABC") == 0);
  worker->answers = true;
  run_for(3s);
  CHECK(score("ABC") == 2);
}

TEST_CASE_METHOD(OneOfEach, "recoveries take turns") {
  for (int number = 0; number < 20; ++number) start_worker(std::to_string(number)).answers = false;
  stop_replica(*replica);
  replica = &start_replica({.max_concurrent_recoveries = 3});
  worker->answers = false;
  for (const Worker& each : workers) each.announce([](EventSink& sink) { store(sink, "A"); });
  run_for(400ms);
  CHECK(requests == 3);
}

TEST_CASE_METHOD(OneOfEach, "a silent worker first loses its traffic, then its blocks, and can come back") {
  stores("AB");
  worker->paused = true;
  run_for(6s);
  CHECK(status().silent);
  CHECK(score("AB") == 2);
  run_for(55s);
  CHECK(source() == nullptr);
  worker->paused = false;
  run_for(100ms);
  CHECK(score("AB") == 2);
}

TEST_CASE_METHOD(OneOfEach, "a long broker outage is not the death of the workers") {
  stores("AB");
  broker_up = false;
  run_for(300s);
  CHECK_FALSE(status().silent);
  CHECK(status().state == SyncState::partial);
  CHECK(score("AB") == 2);
  broker_up = true;
  run_for(100ms);
  CHECK(status().state == SyncState::exact);
}

TEST_CASE_METHOD(OneOfEach, "late messages bring back no worker that left, died or was removed") {
  std::vector<std::string> copies;
  tap(copies);
  worker = &start_worker("gone");
  stores("AB");
  run_for(2s);
  SECTION("left") {
    worker->announcer->goodbye();
    worker->announcer.reset();
  }
  SECTION("died") { worker->announcer.reset(); }
  SECTION("was removed") { replica->sync.remove(worker->key); }
  run_for(70s);
  REQUIRE(source() == nullptr);
  for (int round = 0; round < 3; ++round) {
    deliver_late(copies);
    run_for(1s);
    CHECK(source() == nullptr);
  }
}

TEST_CASE_METHOD(OneOfEach, "a removed worker returns when it is readmitted or restarted") {
  stores("AB");
  replica->sync.remove(worker->key);
  SECTION("readmitted") { replica->sync.readmit(worker->key); }
  SECTION("restarted") { worker = &start_worker("w"); }
  run_for(1100ms);
  CHECK(status().state == SyncState::exact);
}

TEST_CASE_METHOD(OneOfEach, "a worker returns with another block size, and its old epoch stays dead") {
  std::vector<std::string> copies;
  tap(copies);
  stores("AB");
  run_for(2s);
  network = perfect;
  worker->announcer.reset();
  worker = &start_worker("w", 32);
  stores("XY");
  deliver_late(copies);
  run_for(3s);
  CHECK(source()->block_size() == 32);
  CHECK(score("AB") == 0);
  CHECK(score("XY") == 2);
  CHECK(status().restarts == 1);
  CHECK_FALSE(status().duplicate);
}

TEST_CASE_METHOD(OneOfEach, "two live workers with one id are reported, and the index does not flap between them") {
  stores("AB");
  Worker* const twin = &start_worker("w");
  run_for(30s);
  CHECK(status().duplicate);
  CHECK(status().restarts == 1);
  twin->announcer.reset();
  run_for(7s);
  CHECK_FALSE(status().duplicate);
  CHECK(score("AB") == 2);
}

TEST_CASE_METHOD(OneOfEach, "stores without end stay within the memory limit, and the source says that it is trimmed") {
  constexpr std::size_t limit = 2 << 20;
  stop_replica(*replica);
  replica = &start_replica({}, {.max_index_bytes = limit});
  std::size_t most = 0;
  for (std::uint64_t number = 1; number <= 400; ++number) {
    worker->announce([&](EventSink& sink) { sink.stored(Tier::device, std::nullopt, numbered_chain(number, 500)); });
    run_for(50ms);
    most = std::max(most, replica->catalog.memory_bytes());
  }
  CHECK(most <= limit);
  CHECK(status().state == SyncState::trimmed);
  CHECK(status().recoveries == 1);
  CHECK(replica->catalog.pool("m", "default")->match(prompt_of(numbered_chain(400, 500))).at(0).device == 500);

  for (std::uint64_t number = 2; number <= 400; ++number) {
    worker->announce([&](EventSink& sink) { sink.removed(Tier::device, names_of(numbered_chain(number, 500))); });
  }
  run_for(2s);
  CHECK(status().state == SyncState::exact);
  CHECK(source()->counts().blocks[0] == 500);
}

TEST_CASE_METHOD(OneOfEach, "sources past the catalog's limit and foreign messages are counted, with the cause") {
  stop_replica(*replica);
  replica = &start_replica({}, {.max_sources = 2});
  for (int number = 0; number < 3; ++number) start_worker(std::to_string(number));
  run_for(10ms);
  CHECK(replica->catalog.sources().size() == 2);
  CHECK_THAT(replica->sync.totals().last_error, contains("limit of 2 workers"));
  replica->sync.receive("{}", now);
  CHECK(replica->sync.totals().undecodable == 1);
}

}  // namespace
}  // namespace kvatlas::test
