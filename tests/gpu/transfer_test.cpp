// These run on the GPU where there is one, and elsewhere on the ordinary memory that stands in.
#include <algorithm>
#include <numeric>
#include <random>

#include "tests/gpu/pool.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::gpu::test {
namespace {

constexpr Memory tiers[] = {Memory::device, Memory::pinned, Memory::ordinary, Memory::disk};

/// vLLM's BHLNC order, in which one layer's part of a block is several runs within a buffer that all layers share.
Layout heads_outside_layers(std::uint32_t blocks, const BlockShape& shape) {
  const std::size_t run = std::size_t{shape.outer} * shape.tokens * shape.element_bytes * shape.inner / 4;
  std::vector<Region> regions;
  for (std::uint32_t layer = 0; layer < shape.layers; ++layer) {
    for (std::size_t head = 0; head < 4; ++head) {
      regions.push_back({layer, 0, (head * shape.layers + layer) * run, run * 4 * shape.layers, run});
    }
  }
  return {blocks, regions};
}

std::vector<Layout> layouts(std::uint32_t blocks, const BlockShape& shape) {
  return {Layout::contiguous(blocks, shape), Layout::contiguous(blocks, shape, 512),
          Layout::per_layer(blocks, shape, LayerOrder::outer_first),
          Layout::per_layer(blocks, shape, LayerOrder::block_first, 64), heads_outside_layers(blocks, shape)};
}

std::vector<BlockMove> random_moves(std::uint32_t blocks, std::uint32_t count) {
  static std::mt19937 random(1);
  std::vector<std::uint32_t> targets(blocks);
  std::iota(targets.begin(), targets.end(), 0);
  std::shuffle(targets.begin(), targets.end(), random);
  std::vector<BlockMove> moves;
  for (std::uint32_t i = 0; i < count; ++i)
    moves.push_back({static_cast<std::uint32_t>(random() % blocks), targets[i]});
  return moves;
}

void check_move(TransferEngine& engine, const Pool& from, Pool& to, std::uint32_t count,
                std::optional<LayerRange> layers = {}) {
  const TransferResult result = move(engine, from, to, random_moves(to.storage()->layout().blocks(), count), layers);
  REQUIRE(result.error == "");  // NOLINT(readability-container-size-empty): shows the text on failure
  REQUIRE(to.as_expected());
  REQUIRE(from.as_expected());
}

TEST_CASE("blocks go between every pair of tiers and layouts, and their neighbours are untouched") {
  // Keys and values of whole pages; MLA; and elements of an odd width at an odd address.
  const auto [shape, misalignment] =
      GENERATE(std::pair(BlockShape{3, 2, 16, 128, 2}, 0), std::pair(BlockShape{3, 1, 5, 580, 1}, 4),
               std::pair(BlockShape{3, 2, 1, 1412, 3}, 1));
  std::vector<std::unique_ptr<Pool>> pools;
  for (const Layout& layout : layouts(7, shape)) {
    for (const Memory memory : {Memory::device, Memory::pinned, Memory::ordinary}) {
      pools.push_back(std::make_unique<Pool>(memory, layout, misalignment));
    }
  }
  for (int i = 0; i < 2; ++i) pools.push_back(std::make_unique<Pool>(Memory::disk, Layout::contiguous(7, shape)));

  TransferEngine engine;
  for (std::uint32_t to = 0; to < pools.size(); ++to) {
    for (std::uint32_t from = 0; from < pools.size(); ++from) {
      if (from == to) continue;
      CAPTURE(shape.inner, from, to);
      // New bytes each time, or else the pools would soon be alike and a block that went astray would not show.
      Pool fresh(Memory::ordinary, Layout::contiguous(7, shape));
      REQUIRE(move(engine, fresh, *pools[from], first_blocks(7)).ok());
      check_move(engine, *pools[from], *pools[to], 2);
      check_move(engine, *pools[from], *pools[to], 3, LayerRange{to % 2, 1 + from % 2});
    }
  }
}

TEST_CASE("a batch of thousands of blocks arrives whole") {
  const Layout layout = Layout::per_layer(3000, {2, 2, 4, 16, 2}, LayerOrder::outer_first);
  TransferEngine engine;
  for (const Memory memory : tiers) {
    Pool device(Memory::device, layout), other(memory, layout.packed(3000));
    check_move(engine, other, device, 1500);
    check_move(engine, device, other, 1500);
  }
}

TEST_CASE("blocks move within one storage") {
  TransferEngine engine;
  for (const Memory memory : tiers) {
    Pool pool(memory, Layout::per_layer(4, {2, 2, 16, 64, 2}, LayerOrder::outer_first));
    CHECK(move(engine, pool, pool, {{0, 3}, {0, 1}}).ok());
    CHECK(pool.as_expected());
  }
}

TEST_CASE("a transfer that cannot be right is refused with the reason") {
  const auto storage = [](const BlockShape& shape) {
    return Storage::allocate(Memory::ordinary, Layout::contiguous(4, shape));
  };
  const auto a = storage({2, 2, 16, 8, 2}), b = storage({2, 2, 16, 8, 2});
  TransferEngine engine;
  CHECK_THROWS_WITH(engine.submit({a, nullptr}), contains("a source and a target"));
  CHECK_THROWS_WITH(engine.submit({a, storage({4, 1, 16, 8, 2})}), contains("2 layers, but the target 4"));
  CHECK_THROWS_WITH(engine.submit({a, storage({2, 2, 16, 8, 1})}),
                    contains("layer 0 has 512 bytes in the source, but 256"));
  CHECK_THROWS_WITH(engine.submit({a, b, {{4, 0}}}), contains("the source has no block 4"));
  CHECK_THROWS_WITH(engine.submit({a, b, {{0, 4}}}), contains("the target has no block 4"));
  CHECK_THROWS_WITH(engine.submit({a, b, {{0, 1}, {2, 1}}}), contains("block 1 would be written twice"));
  CHECK_THROWS_WITH(engine.submit({a, a, {{0, 1}, {1, 2}}}), contains("block 1 would be both read and written"));
  CHECK_THROWS_WITH(engine.submit({a, b, {{0, 1}}, LayerRange{1, 2}}), contains("not a range"));
  CHECK_THROWS_WITH(engine.submit({a, b, {{0, 1}}, LayerRange{~0U, 2}}), contains("not a range"));
  CHECK_THROWS_WITH(engine.submit({a, b, {{0, 1}}, {}, {}, {7}}), contains("only when the source is on disk"));
  CHECK_THROWS_WITH(TransferEngine({.threads = 0}), contains("threads must be"));
  CHECK(engine.submit({a, b}).ready());
}

TEST_CASE("without a GPU, ordinary memory stands in") {
  const bool has_gpu = why_no_gpu().empty();
  for (const Memory memory : {Memory::device, Memory::pinned}) {
    CHECK(Storage::allocate(memory, Layout(1, {{.length = 8}}))->memory() == (has_gpu ? memory : Memory::ordinary));
  }
}

}  // namespace
}  // namespace kvatlas::gpu::test
