// The two kinds of Storage: memory that can be addressed, and stores that read and write whole blocks.
#pragma once

#include "gpu/driver.hpp"

namespace kvatlas::gpu {

/// Device, pinned or ordinary memory.
class MemoryStorage final : public Storage {
 public:
  MemoryStorage(Memory memory, int device, const Layout& layout, const std::vector<std::span<std::byte>>& buffers,
                std::shared_ptr<void> owner);

  const std::vector<Run>& runs() const { return runs_; }
  /// Null unless this is device memory.
  const DeviceBlocks* on_device() const { return on_device_.get(); }

 private:
  std::shared_ptr<void> owner_;
  std::vector<Run> runs_;
  std::unique_ptr<DeviceBlocks> on_device_;
};

/// Blocks behind blocking calls, such as a file's. The transfer engine supplies the threads, the host
/// buffers, the checksums and the path to the GPU.
///
/// A slot is a block's content, padded to slot_bytes(), at a multiple of disk_alignment in host memory. Calls come
/// from several threads at once, and throw std::runtime_error if a block fails.
class BlockStore : public Storage {
 public:
  std::size_t slot_bytes() const { return layout().regions().front().block_stride; }

  virtual void read(std::uint32_t block, std::byte* slot) = 0;
  /// Writes only `range` of the slot. The rest of the block keeps what it held.
  virtual void write(std::uint32_t block, const std::byte* slot, ContentRange range) = 0;

 protected:
  explicit BlockStore(const Layout& layout)
      : Storage(Memory::disk, 0, layout.packed(layout.blocks(), disk_alignment), {}) {}
};

}  // namespace kvatlas::gpu
