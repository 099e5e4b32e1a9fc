#include "tests/blockmgr/engine.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/wait.hpp"

#include <cstdlib>
#include <deque>
#include <future>
#include <random>
#include <utility>

using namespace kvatlas;
using namespace kvatlas::test;

namespace {

/// A real worker whose copies can be held back, and then let through or failed.
class Gate final : public TierStorage {
 public:
  Gate(const std::shared_ptr<gpu::Storage>& memory, const TierOptions& tiers) : worker_({memory, tiers}) {}

  std::uint32_t capacity(Tier tier) const override { return worker_.capacity(tier); }
  std::vector<SavedBlock> saved() override { return worker_.saved(); }
  void clear() override { worker_.clear(); }
  void copy(CopyOrder order, std::function<void(CopyResult)> done) override {
    std::unique_lock lock(mutex_);
    orders_.push_back(order);
    if (closed_) return held_.push_back({std::move(order), std::move(done)});
    lock.unlock();
    worker_.copy(std::move(order), std::move(done));
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    orders_.clear();
  }
  /// Those since close().
  std::vector<CopyOrder> orders() const {
    const std::scoped_lock lock(mutex_);
    return orders_;
  }
  bool holds(std::size_t count) const {
    return eventually([&] { return orders().size() == count; });
  }
  void open(const std::vector<std::uint32_t>& failing = {}) {
    std::unique_lock lock(mutex_);
    closed_ = false;
    const auto held = std::exchange(held_, {});
    lock.unlock();
    for (const auto& [order, done] : held) {
      worker_.copy(order, [failing, finish = done](const CopyResult&) { finish({failing, "made to fail"}); });
    }
  }

 private:
  mutable std::mutex mutex_;
  bool closed_ = false;
  std::vector<CopyOrder> orders_;
  std::deque<std::pair<CopyOrder, std::function<void(CopyResult)>>> held_;
  TierWorker worker_;
};

struct Gated {
  std::shared_ptr<gpu::Storage> memory = ordinary_memory();
  std::shared_ptr<Gate> gate = std::make_shared<Gate>(memory, TierOptions{.host = {16}});
  Engine engine{{memory}, gate};

  ~Gated() {
    gate->open();
    CHECK(engine.manager.drain(patience));
    CHECK(engine.balanced());
  }

  Slot started(std::string_view letters, Priority priority = 0) {
    Slot slot = engine.manager.open(prompt(letters), {.priority = priority});
    slot.match();
    return slot;
  }
  void compute_only(std::string_view letters, Priority priority = 0) {
    Slot slot = started(letters, priority);
    engine.finish(slot);
  }
  void only_in_host(std::string_view letters) {
    engine.serve(letters);
    engine.wipe_device();
    gate->close();
  }
};

}  // namespace

TEST_CASE("an evicted prefix comes back from the host and then from the disk, in every layout") {
  const gpu::BlockShape mla{.layers = 3, .outer = 1, .tokens = tokens_per_block, .inner = 9, .element_bytes = 1};
  const std::array layouts{gpu::Layout::contiguous(device_blocks, small_shape, 512),
                           gpu::Layout::per_layer(device_blocks, small_shape, gpu::LayerOrder::outer_first),
                           gpu::Layout::per_layer(device_blocks, small_shape, gpu::LayerOrder::block_first),
                           gpu::Layout::per_layer(device_blocks, mla, gpu::LayerOrder::block_first)};
  const TempDir dir;
  Engine engine({.host = {5}, .disk = {20}, .disk_dir = dir.path(), .model = "m"},
                ordinary_memory(layouts[GENERATE(0, 1, 2, 3)]));
  CHECK(engine.serve("ABCD") == match_of(0));
  engine.wipe_device();
  CHECK(engine.serve("ABCD") == match_of(0, 4));
  engine.serve("XYZ");
  engine.wipe_device();
  CHECK(engine.events.held(Tier::disk).size() == 7);
  CHECK(engine.serve("ABCD") == match_of(0, 2, 2));
  CHECK(engine.manager.stats(Tier::host).onboarded == 6);
  CHECK(engine.balanced());
}

TEST_CASE("a disk tier needs no host tier") {
  const TempDir dir;
  Engine engine({.disk = {8}, .disk_dir = dir.path(), .model = "m"});
  engine.serve("ABC");
  engine.wipe_device();
  CHECK(engine.serve("ABCD") == match_of(0, 0, 3));
}

TEST_CASE("the disk admits a block on its second use, and a preemption is not one") {
  Recorder events;
  BlockManager manager({tokens_per_block, 4, nullptr, 4, 20, true, &events});
  Slot slot = manager.open(prompt("ABC"));
  REQUIRE(slot.allocate(12));
  slot.commit(12);
  slot.preempt();
  CHECK(slot.match() == match_of(3));
  slot.free();
  serve(manager, "WXYZ");
  CHECK(events.held(Tier::disk).empty());
  CHECK(serve(manager, "ABD") == match_of(0));
  CHECK(events.held(Tier::disk) == std::set{name("A"), name("AB")});
  CHECK(serve(manager, "ABD") == match_of(3));
  CHECK(events.held(Tier::disk).size() == 3);
}

TEST_CASE_METHOD(Gated, "a tier announces a block only once its bytes are there") {
  gate->close();
  compute_only("ABC");
  REQUIRE(gate->holds(1));
  CHECK(engine.events.held(Tier::host).empty());
  CHECK_FALSE(engine.manager.drain(std::chrono::milliseconds(1)));
  gate->open({2});
  REQUIRE(engine.manager.drain(patience));
  CHECK(engine.events.held(Tier::host) == std::set{name("A"), name("AB")});
  CHECK(engine.manager.stats(Tier::host).failed == 1);
}

TEST_CASE_METHOD(Gated, "a device block is not handed out while an offload reads it") {
  gate->close();
  compute_only("ABCDEF");
  auto wiped = std::async(std::launch::async, [&] { engine.wipe_device(); });
  REQUIRE(eventually([&] { return engine.events.held(Tier::device).empty(); }));
  CHECK(wiped.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout);
  gate->open();
  wiped.get();
  CHECK(engine.serve("ABCDEF") == match_of(0, 6));
}

TEST_CASE_METHOD(Gated, "offloads that have to wait go by priority, in one batch") {
  gate->close();
  for (const char* letters : {"A", "B", "C", "D", "E"}) compute_only(letters);
  compute_only("F", 1);
  REQUIRE(gate->holds(4));
  gate->open();
  REQUIRE(gate->holds(5));
  const std::vector<BlockCopy> batch = gate->orders().back().blocks;
  REQUIRE(batch.size() == 2);
  CHECK(batch[0].key.local == chain("F")[0]);
}

TEST_CASE_METHOD(Gated, "requests that want the same blocks share one load") {
  only_in_host("ABC");
  Slot first = started("ABC");
  Slot second = started("ABD");
  CHECK((first.loading() && second.loading() && second.block_ids().empty()));
  CHECK(engine.events.held(Tier::device).empty());
  first.free();
  gate->open();
  CHECK(engine.finish(second) == match_of(0, 2));
  CHECK(eventually([&] { return engine.manager.stats(Tier::host).onboarded == 3; }));
}

TEST_CASE_METHOD(Gated, "a failed load cuts the hit short, and the block misses until it is computed again") {
  only_in_host("ABCD");
  Slot slot = started("ABCD");
  REQUIRE(gate->holds(1));
  gate->open({1});
  CHECK(slot.wait() == match_of(0, 1));
  CHECK(engine.manager.lookup(chain("ABCD")) == match_of(1));
  CHECK_FALSE(engine.events.held(Tier::host).contains(name("AB")));
  engine.finish(slot);
  slot.free();
  engine.wipe_device();
  CHECK(engine.serve("ABCD") == match_of(0, 4));
}

TEST_CASE_METHOD(Gated, "a hit shrinks to the room on the device") {
  only_in_host("ABCD");
  const auto taken = engine.manager.allocate(Tier::device, 4);
  CHECK(started("ABCD").match() == match_of(0, 2));
}

TEST_CASE_METHOD(Gated, "copies that end after a reset leave nothing behind") {
  only_in_host("AB");
  Slot loading = started("AB");
  compute_only("XY");
  REQUIRE(gate->holds(2));
  engine.manager.reset();
  gate->open();
  CHECK(engine.finish(loading) == match_of(0, 2));
  REQUIRE(engine.manager.drain(patience));
  CHECK(engine.events.state().held == Recorder::State().held);
}

TEST_CASE("an engine with its own device cache stores and loads through offload slots") {
  const auto memory = ordinary_memory();
  const auto gate = std::make_shared<Gate>(memory, TierOptions{.host = {8}});
  BlockManager manager({.block_size = tokens_per_block, .storage = gate});
  const std::vector<SequenceHash> hashes = sequence_hashes(chain("ABC"));
  const std::array written{BlockId{4}, BlockId{0}, BlockId{2}};
  for (std::size_t i = 0; i < 3; ++i) compute(*memory, written[i], hashes[i]);
  OffloadSlot slot = manager.open_offload();
  slot.append(chain("ABC"));
  slot.store(0, written);
  slot.release();
  manager.reclaim(written);

  for (int i = 0; i < 3; ++i) CHECK(slot.match(1, 9) == match_of(0, 2));
  slot.release();
  CHECK(manager.stats(Tier::host).available == 8);
  CHECK_THROWS_WITH(slot.load(written), contains("0 were matched"));
  CHECK_THROWS_WITH(slot.store(1, written), contains("chain has 3"));
  CHECK_THROWS_WITH(slot.store(0, std::array{BlockId{6}}), contains("no device block 6"));

  const std::string neighbour = bytes_of(*memory, BlockId{4});
  slot.match(1, 3);
  slot.load(std::array{BlockId{5}, BlockId{3}});
  CHECK(slot.wait() == 2);
  CHECK(bytes_of(*memory, BlockId{5}) == bytes_of(*memory, BlockId{0}));
  CHECK(bytes_of(*memory, BlockId{3}) == bytes_of(*memory, BlockId{2}));
  CHECK(bytes_of(*memory, BlockId{4}) == neighbour);
  CHECK(manager.stats(Tier::host).available == 8);
}

TEST_CASE("threads that serve, abort and reset never see wrong bytes or lose a block") {
  const TempDir dir;
  Engine engine({.host = {30}, .disk = {80}, .disk_dir = dir.path(), .direct_io = false, .model = "m"},
                ordinary_memory(gpu::Layout::contiguous(20, small_shape)));
  const auto work = [&](unsigned seed) {
    std::mt19937 random(seed);
    for (int i = 0; i < 500; ++i) {
      std::string letters(1 + random() % 6, 'A');
      for (char& letter : letters) letter = "ABC"[random() % 3];
      Slot slot = engine.manager.open(prompt(letters), {.priority = static_cast<Priority>(random() % 2)});
      slot.match();
      if (random() % 5 != 0) engine.finish(slot);
      if (random() % 400 == 0) engine.manager.reset();
    }
  };
  std::vector<std::future<void>> threads(4);
  for (unsigned i = 0; i < threads.size(); ++i) threads[i] = std::async(std::launch::async, work, i);
  for (auto& thread : threads) CHECK_NOTHROW(thread.get());
  REQUIRE(engine.manager.drain(patience));
  CHECK(engine.balanced());
  CHECK(engine.manager.stats(Tier::host).hits > 0);
  CHECK(engine.manager.stats(Tier::disk).offloaded > 0);
}

TEST_CASE("each tier has its metrics") {
  Engine engine({.host = {5}});
  engine.serve("ABC");
  const std::string text = engine.manager.metrics();
  CHECK_THAT(text, contains("# TYPE kvatlas_tier_offloaded_blocks_total counter"));
  CHECK_THAT(text, contains("kvatlas_tier_offloaded_blocks_total{tier=\"host\"} 3"));
  CHECK_THAT(text, contains("kvatlas_tier_capacity_blocks{tier=\"device\"} 6"));
  CHECK_THAT(text, !contains("disk"));
}

TEST_CASE("sizes come in gigabytes or blocks, from options or the environment") {
  const auto host_blocks = [](const TierOptions& tiers) {
    return TierWorker({ordinary_memory(), tiers}).capacity(Tier::host);
  };
  CHECK(host_blocks({.host = {.gigabytes = 0.001}}) == 1'000'000 / 256);
  CHECK(host_blocks({.host = {7, 0.001}}) == 7);
  CHECK_THROWS_WITH(host_blocks({.host = {.gigabytes = 1e-9}}), contains("host tier would hold"));
  CHECK_THROWS_WITH(host_blocks({.host = {.gigabytes = -1}}), contains("host tier would hold"));
  CHECK_THROWS_WITH(host_blocks({.disk = {1}}), contains("disk_dir"));

  setenv("KVATLAS_HOST_CACHE_GB", "0.002", 1);
  CHECK(host_blocks(TierOptions::from_environment()) == 2'000'000 / 256);
  for (const char* bad : {"64GB", "-1", "nan"}) {
    setenv("KVATLAS_HOST_CACHE_GB", bad, 1);
    CHECK_THROWS_WITH(TierOptions::from_environment(), contains("KVATLAS_HOST_CACHE_GB"));
  }
  unsetenv("KVATLAS_HOST_CACHE_GB");
}
