// What only a GPU can show.
#include "base/time.hpp"
#include "tests/gpu/pool.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/skip.hpp"

namespace kvatlas::gpu::test {
namespace {

#define NEED_GPU() \
  if (!why_no_gpu().empty()) SKIP_TEST(why_no_gpu())

// One region a block, so that one kernel can write a block.
const Layout& layout() {
  static const Layout value = Layout::contiguous(4, {1, 2, 16, 128, 2});
  return value;
}

void start_slow_copy(const Pool& from, Pool& to, BlockMove move) {
  const auto source = from.storage()->region(move.from, 0);
  probe().start_slow_copy(to.storage()->region(move.to, 0).data(), source.data(), source.size());
  to.expect(from, {move});
}

void finish_compute() {
  const Fence fence(probe().compute_stream());
  while (!fence.passed()) continue;
}

TEST_CASE("an offload waits for the kernel that writes its block", "[cuda]") {
  NEED_GPU();
  const Memory memory = GENERATE(Memory::pinned, Memory::ordinary, Memory::disk, Memory::device);
  TransferEngine engine;
  Pool computed(Memory::device, layout()), device(Memory::device, layout()), lower(memory, layout());
  REQUIRE(move(engine, device, lower, {{0, 0}}).ok());  // a first transfer allocates, which could hide a race

  start_slow_copy(computed, device, {0, 1});
  CHECK(engine.submit({device.storage(), lower.storage(), {{1, 2}}, {}, Fence(probe().compute_stream())}).wait().ok());
  lower.expect(device, {{1, 2}});
  CHECK(lower.as_expected());
}

TEST_CASE("a load waits for the kernel that reads its block", "[cuda]") {
  NEED_GPU();
  const Memory memory = GENERATE(Memory::pinned, Memory::ordinary, Memory::disk, Memory::device);
  TransferEngine engine;
  Pool read(Memory::device, layout()), device(Memory::device, layout()), lower(memory, layout());
  REQUIRE(move(engine, lower, device, {{0, 0}}).ok());

  start_slow_copy(device, read, {1, 0});
  CHECK(engine.submit({lower.storage(), device.storage(), {{2, 1}}, {}, Fence(probe().compute_stream())}).wait().ok());
  finish_compute();
  device.expect(lower, {{2, 1}});
  CHECK(read.as_expected());
  CHECK(device.as_expected());
}

TEST_CASE("a load that waits behind a stalled stream until its deadline writes nothing", "[cuda]") {
  NEED_GPU();
  const Memory memory = GENERATE(Memory::pinned, Memory::ordinary, Memory::disk, Memory::device);
  TransferEngine engine;
  Pool device(Memory::device, layout()), lower(memory, layout());
  const auto load_within = [&](std::chrono::milliseconds time, BlockMove move) {
    std::byte* unused = device.storage()->region(3, 0).data();
    for (int i = 0; i < 20; ++i) probe().start_slow_copy(unused, unused, 0);
    const Fence stalled(probe().compute_stream());
    const auto deadline = Clock::now() + time;
    return engine.submit({lower.storage(), device.storage(), {move}, {}, stalled, {}, deadline}).wait();
  };

  CHECK(load_within(std::chrono::minutes(1), {0, 0}).ok());
  device.expect(lower, {{0, 0}});
  CHECK_THAT(load_within(std::chrono::milliseconds(20), {2, 1}).error, contains("deadline"));
  finish_compute();
  CHECK(device.as_expected());
}

TEST_CASE("a stream can be made to wait for a load", "[cuda]") {
  NEED_GPU();
  const Memory memory = GENERATE(Memory::pinned, Memory::disk);
  TransferEngine engine;
  Pool read(Memory::device, layout()), device(Memory::device, layout()), lower(memory, layout());

  // The load is held up for twice as long as the kernel that reads it takes to start.
  const auto other = Probe::open();
  std::byte* unused = read.storage()->region(3, 0).data();
  for (int i = 0; i < 2; ++i) other->start_slow_copy(unused, unused, 0);
  const Completion load =
      engine.submit({lower.storage(), device.storage(), {{2, 1}}, {}, Fence(other->compute_stream())});
  device.expect(lower, {{2, 1}});
  load.order_before(probe().compute_stream());
  start_slow_copy(device, read, {1, 0});
  finish_compute();
  CHECK(read.as_expected());
}

TEST_CASE("large blocks arrive whole, through staging or past it", "[cuda]") {
  NEED_GPU();
  // Blocks larger than a staging chunk; many chunks of small pieces; and pieces that are copied directly.
  const auto [shape, blocks] =
      GENERATE(std::pair(BlockShape{300, 2, 16, 2001, 2}, 3U), std::pair(BlockShape{32, 2, 16, 1024, 2}, 80U),
               std::pair(BlockShape{2, 2, 256, 1024, 2}, 20U));
  const Layout scattered = Layout::per_layer(blocks, shape, LayerOrder::outer_first);
  Pool source(Memory::pinned, scattered.packed(blocks)), target(Memory::pinned, scattered.packed(blocks));
  Pool device(Memory::device, scattered), contiguous(Memory::device, scattered.packed(blocks));
  auto moves = first_blocks(blocks - 1);
  for (BlockMove& move : moves) move.to = blocks - 1 - move.from;
  TransferEngine engine;
  CHECK(move(engine, source, device, moves).ok());
  CHECK(move(engine, device, contiguous, moves).ok());
  CHECK(move(engine, device, target, moves).ok());
  CHECK(target.as_expected());
  CHECK(move(engine, contiguous, target, first_blocks(blocks)).ok());
  CHECK(device.as_expected());
  CHECK(contiguous.as_expected());
  CHECK(target.as_expected());
}

// compute-sanitizer reports every failed CUDA call, so it is told to leave this one out.
TEST_CASE("CUDA's refusals reach the caller, and the GPU still works", "[cuda][refusals]") {
  NEED_GPU();
  CHECK_THROWS_WITH(Storage::allocate(Memory::device, layout().packed(1U << 31)), contains("out of memory"));
  CHECK_THROWS_WITH(Storage::allocate(Memory::device, layout(), 999), contains("use GPU 999"));
  TransferEngine engine;
  Pool host(Memory::pinned, layout()), device(Memory::device, layout());
  CHECK_THROWS_WITH(Storage::borrow(Memory::pinned, layout().packed(1), {device.storage()->region(0, 0)}),
                    contains("buffer 0 is not pinned memory"));
  CHECK(move(engine, host, device, first_blocks(4)).ok());
  CHECK(device.as_expected());
}

}  // namespace
}  // namespace kvatlas::gpu::test
