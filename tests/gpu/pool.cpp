#include "tests/gpu/pool.hpp"

#include <algorithm>
#include <cstring>
#include <random>

#include "gpu/src/alignment.hpp"

namespace kvatlas::gpu::test {
namespace {

std::string random_bytes(std::size_t count) {
  static std::mt19937_64 random(1);
  std::string bytes(round_up(count, 8), 0);
  for (std::size_t at = 0; at < bytes.size(); at += 8) {
    const std::uint64_t word = random();
    std::memcpy(bytes.data() + at, &word, 8);
  }
  bytes.resize(count);
  return bytes;
}

}  // namespace

Probe& probe() {
  static Probe* const shared = Probe::open().release();
  return *shared;
}

Pool::Pool(Memory memory, const Layout& layout, std::size_t misalignment) {
  if (memory == Memory::disk) {
    const std::size_t slot = round_up(layout.block_bytes(), disk_alignment);
    for (std::uint32_t block = 0; block < layout.blocks(); ++block) {
      model_ += random_bytes(layout.block_bytes()) + std::string(slot - layout.block_bytes(), 0);
    }
    kvatlas::test::write_file(path(), model_);
    buffer_starts_ = {0};
    storage_ = Storage::open_file(path(), layout);
    return;
  }
  std::size_t bytes = 0;
  for (const std::size_t size : layout.buffer_bytes()) {
    buffer_starts_.push_back(bytes + misalignment);
    bytes += round_up(misalignment + size + 1, disk_alignment);
  }
  model_ = random_bytes(bytes);
  arena_ = Storage::allocate(memory, Layout(1, {{.length = bytes}}));
  probe().copy(arena_->region(0, 0).data(), model_.data(), bytes);
  std::vector<std::span<std::byte>> buffers;
  for (std::size_t i = 0; i < buffer_starts_.size(); ++i) {
    buffers.push_back(arena_->region(0, 0).subspan(buffer_starts_[i], layout.buffer_bytes()[i]));
  }
  storage_ = Storage::borrow(arena_->memory(), layout, buffers, arena_);
}

std::size_t Pool::position(const Region& region, std::uint32_t block) const {
  return buffer_starts_[region.buffer] + region.offset + block * region.block_stride;
}

void Pool::expect(const Pool& from, const std::vector<BlockMove>& moves, std::optional<LayerRange> layers) {
  for (const BlockMove move : moves) {
    std::string content;
    for (const Region& region : from.storage_->layout().regions()) {
      content.append(from.model_, from.position(region, move.from), region.length);
    }
    std::size_t at = 0;
    for (const Region& region : storage_->layout().regions()) {
      if (!layers || region.layer - layers->first < layers->count) {
        model_.replace(position(region, move.to), region.length, content, at, region.length);
      }
      at += region.length;
    }
  }
}

bool Pool::as_expected() const {
  if (!arena_) return kvatlas::test::read_file(path()) == model_;
  std::string actual(model_.size(), 0);
  probe().copy(actual.data(), arena_->region(0, 0).data(), actual.size());
  return actual == model_;
}

TransferResult move(TransferEngine& engine, const Pool& from, Pool& to, const std::vector<BlockMove>& moves,
                    std::optional<LayerRange> layers, std::vector<std::uint64_t> checksums) {
  TransferResult result = engine.submit({from.storage(), to.storage(), moves, layers, {}, std::move(checksums)}).wait();
  for (std::uint32_t i = 0; i < moves.size(); ++i) {
    if (!std::ranges::binary_search(result.failed, i)) to.expect(from, {moves[i]}, layers);
  }
  return result;
}

std::vector<BlockMove> first_blocks(std::uint32_t count) {
  std::vector<BlockMove> moves;
  for (std::uint32_t block = 0; block < count; ++block) moves.push_back({block, block});
  return moves;
}

}  // namespace kvatlas::gpu::test
