#include "host_path.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "alignment.hpp"
#include "checksum.hpp"
#include "gpu/back_ends.hpp"
#include "gpu/host_memory.hpp"

namespace kvatlas::gpu {
namespace {

// Enough to hide the cost of a DMA's start, and little enough to be checksummed while it is in the CPU's cache.
constexpr std::size_t task_bytes = std::size_t{4} << 20;
constexpr std::size_t max_task_blocks = 64;

std::size_t slot_bytes(const Job& job) { return round_up(job.transfer().from->layout().block_bytes(), disk_alignment); }

/// The calling thread's buffer for blocks on their way.
std::byte* bounce_buffer(std::size_t bytes, const Storage* on_device) {
  thread_local struct {
    std::shared_ptr<std::byte> memory;
    std::size_t bytes = 0;
    bool pinned = false;
  } buffer;
  if (buffer.bytes < bytes || (on_device && !buffer.pinned)) {
    bytes = std::max(bytes, task_bytes);
    buffer = {on_device ? allocate_pinned(bytes, on_device->device()) : allocate_ordinary(bytes), bytes,
              on_device != nullptr};
  }
  return buffer.memory.get();
}

/// One task. Blocks pass through a row of slots in host memory, unless an end can serve as those slots itself.
class HostMove {
 public:
  HostMove(Job& job, Slice slice)
      : job_(job),
        slice_(slice),
        moves_(job.moves(slice)),
        layout_(job.transfer().from->layout()),
        from_(dynamic_cast<const MemoryStorage*>(job.transfer().from.get())),
        to_(dynamic_cast<const MemoryStorage*>(job.transfer().to.get())) {}

  void run() {
    if (from_ && to_ && !from_->on_device() && !to_->on_device()) {
      copy_pieces(pieces_of(from_->runs(), to_->runs(), job_.range()), moves_);
    } else if (!from_ && serves_as_slots(to_) && !job_.transfer().deadline) {
      // A read cannot be recalled, so only a transfer without a deadline may read straight into its destination.
      for (std::uint32_t i = 0; i < slice_.count; ++i) read(i, to_->runs().front().at(moves_[i].to));
    } else if (job_.writes_to_disk() && serves_as_slots(from_)) {
      for (std::uint32_t i = 0; i < slice_.count; ++i) write(i, from_->runs().front().at(moves_[i].from));
    } else {
      const Storage* on_device = from_ && from_->on_device() ? from_ : to_ && to_->on_device() ? to_ : nullptr;
      const Run slots{
          bounce_buffer(slice_.count * slot_bytes(job_), on_device), slot_bytes(job_), {0, layout_.block_bytes()}};
      const std::vector<BlockMove> arrived = fill(slots);
      job_.check_deadline();
      if (job_.transfer().to) drain(slots, arrived);
    }
  }

 private:
  bool serves_as_slots(const MemoryStorage* storage) const {
    if (!storage || storage->on_device() || storage->runs().size() != 1) return false;
    const Run& run = storage->runs().front();
    return job_.range().size() == slot_bytes(job_) && run.stride % disk_alignment == 0 &&
           round_up(run.base, disk_alignment) == run.base;
  }

  /// Returns the moves out of the slots whose blocks arrived.
  std::vector<BlockMove> fill(const Run& slots) {
    std::vector<BlockMove> in, out;
    for (std::uint32_t i = 0; i < slice_.count; ++i) {
      in.push_back({moves_[i].from, i});
      if (from_ || read(i, slots.at(i))) out.push_back({i, moves_[i].to});
    }
    if (from_ && from_->on_device()) {
      from_->on_device()->to_host({&slots, 1}, in, job_.range(), {})->wait();
    } else if (from_) {
      copy_pieces(pieces_of(from_->runs(), {&slots, 1}, job_.range()), in);
    }
    return out;
  }

  void drain(const Run& slots, const std::vector<BlockMove>& out) {
    if (!to_) {
      for (const BlockMove move : out) {
        // The padding would otherwise carry another block's bytes to the disk.
        std::memset(slots.at(move.from) + slots.content.end, 0, slots.stride - slots.content.end);
        write(move.from, slots.at(move.from));
      }
    } else if (to_->on_device()) {
      to_->on_device()->from_host({&slots, 1}, out, job_.range(), {})->wait();
    } else {
      copy_pieces(pieces_of({&slots, 1}, to_->runs(), job_.range()), out);
    }
  }

  bool read(std::uint32_t i, std::byte* slot) {
    return for_one_block(i, [&] {
      static_cast<BlockStore&>(*job_.transfer().from).read(moves_[i].from, slot);
      const auto& expected = job_.transfer().checksums;
      if (!expected.empty() && checksum(layout_, slot, {0, layout_.layers()}) != expected[slice_.first + i]) {
        throw std::runtime_error(fmt::format("block {} on disk is damaged: its checksum differs", moves_[i].from));
      }
    });
  }

  void write(std::uint32_t i, const std::byte* slot) {
    for_one_block(i, [&] {
      job_.set_checksum(slice_.first + i, checksum(layout_, slot, job_.layers()));
      static_cast<BlockStore&>(*job_.transfer().to).write(moves_[i].to, slot, job_.range());
    });
  }

  /// A failure in `action` costs only this block.
  template <typename Action>
  bool for_one_block(std::uint32_t i, Action action) {
    try {
      job_.check_not_cancelled();
      action();
      return true;
    } catch (const std::exception& error) {
      job_.fail({slice_.first + i, 1}, error.what());
      return false;
    }
  }

  Job& job_;
  Slice slice_;
  std::span<const BlockMove> moves_;
  const Layout& layout_;
  // Null for an end that is a BlockStore.
  const MemoryStorage* from_;
  const MemoryStorage* to_;
};

}  // namespace

std::uint32_t blocks_per_task(const Job& job, std::uint32_t threads) {
  const Transfer& transfer = job.transfer();
  std::size_t blocks = std::min(task_bytes / slot_bytes(job), max_task_blocks);
  if (transfer.from->memory() == Memory::disk || job.writes_to_disk()) {
    blocks = std::min(blocks, transfer.blocks.size() / threads);  // a disk is fastest with many requests in flight
  }
  return static_cast<std::uint32_t>(std::max<std::size_t>(blocks, 1));
}

void move_on_host(Job& job, Slice slice) {
  try {
    job.check_not_cancelled();
    if (const EventPtr& fence = job.transfer().after.event()) fence->wait();
    job.check_deadline();
    job.note_start();
    HostMove(job, slice).run();
  } catch (const std::exception& error) {
    job.fail(slice, error.what());
  }
  job.finish(slice.count);
}

}  // namespace kvatlas::gpu
