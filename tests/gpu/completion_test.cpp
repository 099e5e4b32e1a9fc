#include <atomic>
#include <cstring>
#include <future>
#include <thread>

#include "base/time.hpp"
#include "gpu/back_ends.hpp"
#include "tests/gpu/pool.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/wait.hpp"

namespace kvatlas::gpu::test {
namespace {

using kvatlas::test::eventually;
using namespace std::chrono_literals;

const Layout& layout() {
  static const Layout value = Layout::contiguous(8, {2, 2, 16, 64, 2});
  return value;
}

/// A back end that the engine does not know, as one for a network would be. It answers only once it is let.
class SlowPeer final : public BlockStore {
 public:
  SlowPeer() : BlockStore(test::layout()) {}

  void read(std::uint32_t block, std::byte* slot) override {
    wait();
    if (block == 7) throw std::runtime_error("the peer has gone");
    std::memset(slot, static_cast<int>(block) + 1, slot_bytes());
  }
  void write(std::uint32_t, const std::byte*, ContentRange) override { wait(); }

  void let_go() { gate_.set_value(); }

  std::atomic<int> calls = 0;

 private:
  void wait() {
    ++calls;
    std::shared_future(opened_).wait();
  }

  std::promise<void> gate_;
  const std::shared_future<void> opened_ = gate_.get_future().share();
};

struct Fixture {
  std::shared_ptr<SlowPeer> peer = std::make_shared<SlowPeer>();
  std::shared_ptr<Storage> memory = Storage::allocate(Memory::ordinary, layout());
  std::unique_ptr<TransferEngine> engine =
      std::make_unique<TransferEngine>(TransferOptions{.threads = 1, .max_transfers = 3});
};

TEST_CASE_METHOD(Fixture, "a completion can be polled, waited for and given callbacks, and carries the error") {
  const Completion load = engine->submit({peer, memory, {{2, 0}, {7, 1}}});
  std::promise<std::string> heard;
  load.then([](const TransferResult&) { throw std::logic_error("a careless callback"); });
  load.then([&](const TransferResult& result) { heard.set_value(result.error); });
  CHECK(!load.ready());
  CHECK(!load.wait_for(5ms));

  peer->let_go();
  CHECK(load.wait().failed == std::vector<std::uint32_t>{1});
  CHECK(load.ready());
  CHECK(load.wait_for(std::chrono::milliseconds::max())->error == "the peer has gone");
  CHECK(heard.get_future().get() == "the peer has gone");
  CHECK(memory->region(0, 1).back() == std::byte{3});

  bool called = false;
  load.then([&](const TransferResult&) { called = true; });
  CHECK(called);
}

TEST_CASE_METHOD(Fixture, "a transfer goes on without its completion, and keeps lent memory until it ends") {
  auto lent = std::make_shared<std::vector<std::byte>>(layout().buffer_bytes()[0]);
  engine->submit({peer, Storage::borrow(Memory::ordinary, layout(), {std::span(*lent)}, lent), {{4, 0}}});
  CHECK(lent.use_count() == 2);
  peer->let_go();
  engine->submit({peer, memory, {{0, 0}}}).wait();  // the one thread takes them in order
  CHECK(lent.use_count() == 1);
  CHECK(lent->front() == std::byte{5});
}

TEST_CASE_METHOD(Fixture, "cancelling spares the block in flight and fails the rest") {
  const Completion load = engine->submit({peer, memory, first_blocks(4)});
  CHECK(eventually([&] { return peer->calls == 1; }));
  load.cancel();
  CHECK(!load.ready());
  peer->let_go();
  CHECK(load.wait().failed == std::vector<std::uint32_t>{1, 2, 3});
  CHECK_THAT(load.wait().error, contains("cancelled"));
}

TEST_CASE_METHOD(Fixture, "a read that returns after the deadline writes nothing") {
  // The second layout could take a read in place, and the first could not.
  const Layout shape = GENERATE(Layout::per_layer(8, {2, 2, 16, 64, 2}, LayerOrder::outer_first), layout());
  Pool target(Memory::ordinary, shape);
  const auto deadline = Clock::now() + 500ms;
  const Completion load =
      engine->submit({.from = peer, .to = target.storage(), .blocks = {{2, 0}}, .deadline = deadline});
  REQUIRE(eventually([&] { return Clock::now() > deadline; }));
  peer->let_go();
  CHECK(load.wait().failed == std::vector<std::uint32_t>{0});
  CHECK_THAT(load.wait().error, contains("deadline"));
  CHECK(peer->calls == 1);
  CHECK(target.as_expected());
}

TEST_CASE_METHOD(Fixture, "a load does not wait behind a stalled write") {
  const Completion write = engine->submit({memory, peer, first_blocks(2)});
  CHECK(engine->submit({memory, memory, {{4, 5}}}).wait().ok());
  CHECK(!write.ready());
  peer->let_go();
}

TEST_CASE_METHOD(Fixture, "transfers past the limit fail at once, and there is room again later") {
  std::vector<Completion> loads;
  for (std::uint32_t i = 0; i < 4; ++i) loads.push_back(engine->submit({peer, memory, {{i, i}}}));
  CHECK(loads[3].ready());
  peer->let_go();
  CHECK_THAT(loads[3].wait().error, contains("3 transfers are already in flight"));
  CHECK(loads[2].wait().ok());
  CHECK(engine->submit({peer, memory, {{3, 3}}}).wait().ok());
}

TEST_CASE("shutting down completes every transfer, even as callbacks submit more") {
  const auto device = Storage::allocate(Memory::device, layout().packed(512));
  const auto host = Storage::allocate(Memory::pinned, layout().packed(512));
  const kvatlas::test::TempDir folder;
  const auto disk = Storage::open_file(folder / "blocks", layout().packed(512));
  std::atomic<int> completed = 0;
  {
    TransferEngine engine;
    for (std::uint32_t block = 0; block < 512; ++block) {
      engine.submit({device, host, {{block, block}}}).then([&, block](const TransferResult&) {
        engine.submit({host, disk, {{block, block}}}).then([&](const TransferResult&) { ++completed; });
      });
    }
  }
  CHECK(completed == 512);
  CHECK(device.use_count() + host.use_count() + disk.use_count() == 3);
}

TEST_CASE_METHOD(Fixture, "a callback may destroy the engine, which cancels what is queued") {
  const Completion first = engine->submit({peer, memory, {{0, 0}}});
  const Completion second = engine->submit({peer, memory, {{1, 1}}});
  first.then([this](const TransferResult&) { engine.reset(); });
  peer->let_go();
  CHECK_THAT(second.wait().error, contains("shutting down"));
}

TEST_CASE("many threads share one engine") {
  constexpr std::uint32_t threads = 4, share = 40;
  const Layout scattered = Layout::per_layer(threads * share, {4, 2, 16, 64, 2}, LayerOrder::outer_first);
  Pool source(Memory::pinned, scattered.packed(threads * share)), device(Memory::device, scattered);
  Pool target(Memory::pinned, scattered.packed(threads * share));
  TransferEngine engine;
  std::vector<std::jthread> running;
  for (std::uint32_t thread = 0; thread < threads; ++thread) {
    running.emplace_back([&, thread] {
      for (std::uint32_t block = thread * share; block < (thread + 1) * share; ++block) {
        engine.submit({source.storage(), device.storage(), {{block, block}}}).wait();
        engine.submit({device.storage(), target.storage(), {{block, block}}}).wait();
      }
    });
  }
  running.clear();
  target.expect(source, first_blocks(threads * share));
  CHECK(target.as_expected());
}

}  // namespace
}  // namespace kvatlas::gpu::test
