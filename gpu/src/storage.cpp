#include <fmt/core.h>

#include <bit>
#include <stdexcept>

#include "alignment.hpp"
#include "gpu/back_ends.hpp"
#include "gpu/host_memory.hpp"

namespace kvatlas::gpu {
namespace {

void check_not_disk(Memory memory) {
  if (memory == Memory::disk) throw std::invalid_argument("storage on disk needs a path: use open_file");
}

/// A boundary for buffers that keeps every alignment that the layout's offsets have.
std::size_t buffer_alignment(const Layout& layout) {
  std::size_t bits = max_alignment;
  for (const Region& region : layout.regions()) bits |= region.block_stride;
  return std::max(std::size_t{1} << std::countr_zero(bits), disk_alignment);
}

/// Checks that the buffers are what the caller says, and returns their device.
int checked_device(Memory memory, const std::vector<std::span<std::byte>>& buffers) {
  if (memory == Memory::ordinary) return 0;
  const char* name = memory == Memory::device ? "device" : "pinned";
  if (!driver()) throw std::invalid_argument(fmt::format("cannot borrow {} memory: {}", name, why_no_gpu()));
  const int device = driver()->place_of(buffers.front().data()).device;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    for (const std::byte* address : {buffers[i].data(), buffers[i].data() + buffers[i].size() - 1}) {
      const Driver::Place place = driver()->place_of(address);
      if (place.memory != memory) throw std::invalid_argument(fmt::format("buffer {} is not {} memory", i, name));
      if (memory == Memory::device && place.device != device) {
        throw std::invalid_argument(
            fmt::format("buffer {} is on GPU {}, but buffer 0 on GPU {}", i, place.device, device));
      }
    }
  }
  return device;
}

}  // namespace

Storage::Storage(Memory memory, int device, Layout layout, std::vector<std::span<std::byte>> buffers)
    : memory_(memory), device_(device), layout_(std::move(layout)), buffers_(std::move(buffers)) {}

MemoryStorage::MemoryStorage(Memory memory, int device, const Layout& layout,
                             const std::vector<std::span<std::byte>>& buffers, std::shared_ptr<void> owner)
    : Storage(memory, device, layout, buffers), owner_(std::move(owner)), runs_(runs_of(layout, buffers)) {
  if (memory == Memory::device) on_device_ = driver()->describe(runs_, device);
}

std::shared_ptr<Storage> Storage::allocate(Memory memory, Layout layout, int device) {
  check_not_disk(memory);
  if (memory != Memory::ordinary && !driver()) memory = Memory::ordinary;
  const std::size_t alignment = buffer_alignment(layout);
  std::size_t bytes = 0;
  for (const std::size_t size : layout.buffer_bytes()) {
    if (__builtin_add_overflow(bytes, round_up(size, alignment), &bytes) || bytes > SIZE_MAX / 2) {
      throw std::runtime_error("cannot allocate the storage: its size overflows");
    }
  }
  auto owner = memory == Memory::device   ? driver()->allocate(bytes + alignment, device)
               : memory == Memory::pinned ? allocate_pinned(bytes, device)
                                          : allocate_ordinary(bytes);
  std::vector<std::span<std::byte>> buffers;
  std::byte* next = round_up(owner.get(), alignment);
  for (const std::size_t size : layout.buffer_bytes()) {
    buffers.emplace_back(next, size);
    next += round_up(size, alignment);
  }
  return std::make_shared<MemoryStorage>(memory, device, layout, buffers, std::move(owner));
}

std::shared_ptr<Storage> Storage::borrow(Memory memory, Layout layout, std::vector<std::span<std::byte>> buffers,
                                         std::shared_ptr<void> owner) {
  check_not_disk(memory);
  const auto& needed = layout.buffer_bytes();
  if (buffers.size() != needed.size()) {
    throw std::invalid_argument(
        fmt::format("the layout has {} buffers, but {} are lent", needed.size(), buffers.size()));
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const std::size_t size = buffers[i].data() ? buffers[i].size() : 0;
    if (size < needed[i]) {
      throw std::invalid_argument(
          fmt::format("buffer {} has {} bytes, but {} blocks need {}", i, size, layout.blocks(), needed[i]));
    }
  }
  return std::make_shared<MemoryStorage>(memory, checked_device(memory, buffers), layout, buffers, std::move(owner));
}

std::span<std::byte> Storage::region(std::uint32_t block, std::size_t region) const {
  if (buffers_.empty()) throw std::invalid_argument("a block on disk has no address: transfer it to memory");
  if (block >= layout_.blocks() || region >= layout_.regions().size()) {
    throw std::out_of_range(fmt::format("there is no region {} of block {} among {} blocks of {} regions", region,
                                        block, layout_.blocks(), layout_.regions().size()));
  }
  const Region& found = layout_.regions()[region];
  return buffers_[found.buffer].subspan(found.offset + block * found.block_stride, found.length);
}

}  // namespace kvatlas::gpu
