// A small engine with real bytes: each byte of a block depends on the block's hash, the rank and the byte's position.
#pragma once

#include <kvatlas/blockmgr/worker.hpp>

#include "tests/blockmgr/fixtures.hpp"

namespace kvatlas::test {

inline constexpr gpu::BlockShape small_shape{.layers = 2, .tokens = tokens_per_block, .inner = 8};
inline constexpr std::uint32_t device_blocks = 6;

inline std::shared_ptr<gpu::Storage> ordinary_memory(gpu::Layout layout = gpu::Layout::contiguous(device_blocks,
                                                                                                  small_shape)) {
  return gpu::Storage::allocate(gpu::Memory::ordinary, std::move(layout));
}

inline std::string bytes_of(const gpu::Storage& memory, BlockId block) {
  std::string bytes;
  for (std::size_t i = 0; i < memory.layout().regions().size(); ++i) {
    const std::span<std::byte> region = memory.region(static_cast<std::uint32_t>(block), i);
    bytes.append(reinterpret_cast<const char*>(region.data()), region.size());
  }
  return bytes;
}

inline std::string pattern(SequenceHash hash, std::size_t rank, std::size_t size) {
  std::string bytes(size, '\0');
  std::uint64_t state = static_cast<std::uint64_t>(hash) + rank;
  for (char& byte : bytes) byte = static_cast<char>((state = state * 6364136223846793005ULL + 1) >> 56);
  return bytes;
}

inline void compute(const gpu::Storage& memory, BlockId block, SequenceHash hash, std::size_t rank = 0) {
  const std::string bytes = pattern(hash, rank, memory.layout().block_bytes());
  const char* next = bytes.data();
  for (std::size_t i = 0; i < memory.layout().regions().size(); ++i) {
    for (std::byte& byte : memory.region(static_cast<std::uint32_t>(block), i)) byte = static_cast<std::byte>(*next++);
  }
}

struct Engine {
  /// `memory` has each rank's device memory.
  Engine(std::vector<std::shared_ptr<gpu::Storage>> memory, const std::shared_ptr<TierStorage>& storage,
         bool disk_filter = false)
      : ranks(std::move(memory)),
        manager({.block_size = tokens_per_block,
                 .device_blocks = storage->capacity(Tier::device),
                 .storage = storage,
                 .disk_filter = disk_filter,
                 .events = &events}) {}

  explicit Engine(const TierOptions& tiers, const std::shared_ptr<gpu::Storage>& memory = ordinary_memory())
      : Engine({memory}, std::make_shared<TierWorker>(TierWorkerOptions{memory, tiers})) {}

  /// Checks the bytes of the hit, and computes the rest. Throws if a byte is wrong. Nothing if there is no room.
  std::optional<CacheHit> finish(Slot& slot) {
    const CacheHit hit = slot.wait();
    const std::size_t blocks = slot.hashes().size();
    if (!slot.allocate(blocks * tokens_per_block)) return std::nullopt;
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      for (std::size_t i = 0; i < blocks; ++i) {
        const BlockId block = slot.block_ids()[i];
        if (i >= hit.tokens / tokens_per_block) {
          compute(*ranks[rank], block, slot.hashes()[i], rank);
        } else if (bytes_of(*ranks[rank], block) != pattern(slot.hashes()[i], rank, block_bytes())) {
          throw std::runtime_error("a hit has wrong bytes");
        }
      }
    }
    slot.commit(blocks * tokens_per_block);
    return hit;
  }

  /// Serves a request, and waits for its offloads.
  CacheHit serve(std::string_view letters) {
    Slot slot = manager.open(prompt(letters));
    slot.match();
    const CacheHit hit = finish(slot).value();
    if (!manager.drain(patience)) throw std::runtime_error("offloads did not end");
    return hit;
  }

  /// Evicts every block of the device, and overwrites it.
  void wipe_device() {
    const auto all = manager.allocate(Tier::device, manager.stats(Tier::device).capacity, patience);
    for (const MutableBlock& block : all.value()) {
      for (const auto& memory : ranks) compute(*memory, block.id(), {});
    }
  }

  std::size_t block_bytes() const { return ranks[0]->layout().block_bytes(); }

  /// Whether no block is pinned or lost, and the events add up to what the tiers hold.
  bool balanced() const {
    for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
      const TierStats stats = manager.stats(tier);
      if (stats.available != stats.capacity || stats.cached != events.held(tier).size()) return false;
    }
    return events.state().faults == 0;
  }

  std::vector<std::shared_ptr<gpu::Storage>> ranks;
  Recorder events;
  BlockManager manager;
};

}  // namespace kvatlas::test
