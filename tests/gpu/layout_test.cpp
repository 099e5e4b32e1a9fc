#include <kvatlas/gpu/storage.hpp>

#include <algorithm>
#include <numeric>
#include <set>

#include "tests/support/catch.hpp"

namespace kvatlas::gpu {
namespace {

using Regions = std::vector<Region>;

// A piece is 4 * 5 * 3 = 60 bytes.
constexpr BlockShape shape{.layers = 2, .outer = 2, .tokens = 4, .inner = 5, .element_bytes = 3};

Layout of_tensor(std::uint32_t blocks, const TensorShape& tensor) { return Layout::of_tensors(blocks, {&tensor, 1}); }

TEST_CASE("a contiguous layout pads whole blocks to the alignment") {
  const Layout layout = Layout::contiguous(10, shape, 256);
  CHECK(layout.regions() == Regions{{0, 0, 0, 256, 120}, {1, 0, 120, 256, 120}});
  CHECK(layout.block_bytes() == 240);
  CHECK(layout.buffer_bytes() == std::vector<std::size_t>{9 * 256 + 240});
}

TEST_CASE("a layout for each layer follows the order of its axes") {
  CHECK(Layout::per_layer(10, shape, LayerOrder::outer_first).regions() ==
        Regions{{0, 0, 0, 60, 60}, {0, 0, 600, 60, 60}, {1, 1, 0, 60, 60}, {1, 1, 600, 60, 60}});
  CHECK(Layout::per_layer(10, shape, LayerOrder::block_first, 64).regions() ==
        Regions{{0, 0, 0, 128, 60}, {0, 0, 64, 128, 60}, {1, 1, 0, 128, 60}, {1, 1, 64, 128, 60}});
}

TEST_CASE("a tensor becomes as few regions as its strides allow") {
  // FlashAttention's [2, B, N, H, D], MLA's [B, N, D], and kernel blocks half the size of the scheduler's.
  CHECK(of_tensor(7, {{2, 7, 4, 3, 5}, {420, 60, 15, 5, 1}, 2, 1}).regions() ==
        Regions{{0, 0, 0, 120, 120}, {0, 0, 840, 120, 120}});
  CHECK(of_tensor(7, {{7, 4, 9}, {36, 9, 1}, 1, 0}).regions() == Regions{{0, 0, 0, 36, 36}});
  CHECK(of_tensor(7, {{14, 2, 9}, {18, 9, 1}, 1, 0}).regions() == Regions{{0, 0, 0, 36, 36}});
}

TEST_CASE("a view in any physical order gives each block exactly its own elements") {
  const std::vector<std::size_t> sizes{6, 3, 4, 2, 5};  // kernel blocks, heads, tokens, channels, layers
  std::vector<std::size_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  do {
    std::vector<std::size_t> strides(sizes.size());
    std::size_t stride = 1;
    for (const std::size_t axis : order) {
      strides[axis] = stride;
      stride *= sizes[axis];
    }
    const Layout layout = of_tensor(3, {{6, 3, 4, 2}, {strides.begin(), strides.end() - 1}, 1, 0});

    std::set<std::size_t> expected;
    for (std::size_t i = 0; i < 2 * 3 * 4 * 2; ++i) {
      expected.insert((2 + i % 2) * strides[0] + i / 2 % 3 * strides[1] + i / 6 % 4 * strides[2] + i / 24 * strides[3]);
    }
    std::vector<std::size_t> actual;
    for (const Region& region : layout.regions()) {
      for (std::size_t i = 0; i < region.length; ++i) actual.push_back(region.offset + region.block_stride + i);
    }
    REQUIRE(std::ranges::equal(actual, expected));
  } while (std::next_permutation(order.begin(), order.end()));
}

TEST_CASE("a shape that does not add up is refused with the reason") {
  CHECK_THROWS_WITH(Layout::contiguous(0, shape), contains("at least 1 block"));
  CHECK_THROWS_WITH(Layout::contiguous(1, {}), contains("inner must be at least 1"));
  CHECK_THROWS_WITH(Layout::contiguous(1, shape, 48), contains("power of two"));
  CHECK_THROWS_WITH(Layout::contiguous(1, {1, 1, ~0U, ~0U, ~0U}), contains("overflow"));
  CHECK_THROWS_WITH(Layout::contiguous(1, {1, 2, 1U << 15, 1U << 15, 2}), contains("a block is larger than"));
  CHECK_THROWS_WITH(Layout::contiguous(1, {~0U, 1, 1, 1, 1}), contains("separate regions"));

  CHECK_THROWS_WITH(Layout(2, {}), contains("at least 1 region"));
  CHECK_THROWS_WITH(Layout(2, {{0, 0, 0, 8, 0}}), contains("is empty"));
  CHECK_THROWS_WITH(Layout(2, {{0, 0, 0, 8, 9}}), contains("blocks overlap"));
  CHECK_THROWS_WITH(Layout(2, {{1, 0, 0, 8, 8}}), contains("out of turn"));
  CHECK_THROWS_WITH(Layout(2, {{0, 1, 0, 8, 8}, {1, 1, 16, 8, 8}}), contains("without gaps"));
  CHECK_THROWS_WITH(Layout(2, {{0, 0, 0, 16, 8}, {1, 0, 7, 16, 8}}), contains("layers 0 and 1 overlap"));
  CHECK_THROWS_WITH(Layout(2, {{0, 0, 0, 16, 8}, {1, 0, 9, 16, 8}}), contains("overlap"));
  CHECK_THROWS_WITH(Layout(2, {{0, 0, 0, 8, 8}, {1, 0, 8, 8, 8}}), contains("overlap"));
  CHECK_THROWS_WITH(Layout(1, {{0, 0, 0, 0, 8}, {1, 0, 4, 0, 8}}), contains("overlap"));
  CHECK_THROWS_WITH(Layout(3, {{0, 0, 0, 16, 4}, {1, 0, 4, 12, 4}}), contains("different block strides"));

  CHECK_THROWS_WITH(of_tensor(4, {{6, 8}, {8, 1}}), contains("not a multiple of the 4 blocks"));
  CHECK_THROWS_WITH(of_tensor(6, {{6, 8}, {8}}), contains("2 sizes but 1 strides"));
  CHECK_THROWS_WITH(of_tensor(6, {{6, 8}, {8, 1}, 2, 2}), contains("no axis 2"));
  CHECK_THROWS_WITH(of_tensor(6, {{6, 2, 8}, {8, 0, 1}}), contains("overlap"));
}

TEST_CASE("allocated memory is zeroed and keeps the layout's alignment") {
  const auto storage = Storage::allocate(Memory::ordinary, Layout::per_layer(3, shape, LayerOrder::outer_first, 65536));
  for (std::size_t region = 0; region < 4; ++region) {
    const auto bytes = storage->region(2, region);
    CHECK(reinterpret_cast<std::uintptr_t>(bytes.data()) % 65536 == 0);
    CHECK(std::ranges::count(bytes, std::byte{0}) == 60);
  }
  CHECK_THROWS_AS(storage->region(3, 0), std::out_of_range);
  CHECK_THROWS_AS(storage->region(0, 4), std::out_of_range);
}

TEST_CASE("more memory than the machine has is refused") {
  const Layout petabyte = Layout::contiguous(1U << 30, {1, 1, 1024, 1024, 1});
  for (const Memory memory : {Memory::ordinary, Memory::pinned}) {
    CHECK_THROWS_WITH(Storage::allocate(memory, petabyte), contains("this process can have"));
  }
}

TEST_CASE("lent memory must be as large as the layout and of the kind claimed") {
  const Layout layout = Layout::contiguous(2, shape);
  std::vector<std::byte> memory(480);
  const std::span<std::byte> all(memory);
  CHECK(Storage::borrow(Memory::ordinary, layout, {all})->region(1, 1).data() == &memory[360]);
  CHECK_THROWS_WITH(Storage::borrow(Memory::ordinary, layout, {all.first(479)}), contains("2 blocks need 480"));
  CHECK_THROWS_WITH(Storage::borrow(Memory::ordinary, layout, {all, all}), contains("1 buffers, but 2 are lent"));
  CHECK_THROWS_WITH(Storage::borrow(Memory::device, layout, {all}), contains("device memory"));
  CHECK_THROWS_WITH(Storage::borrow(Memory::pinned, layout, {all}), contains("pinned memory"));
}

}  // namespace
}  // namespace kvatlas::gpu
