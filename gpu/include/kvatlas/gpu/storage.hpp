// A Storage is the memory that holds blocks. It may be on a GPU, in host memory or in a file.
//
// A storage does not change once it is made, so any thread may use it. A transfer keeps both of its ends alive.
#pragma once

#include <kvatlas/gpu/layout.hpp>

#include <memory>
#include <string>

namespace kvatlas::gpu {

enum class Memory : std::uint8_t { device, pinned, ordinary, disk };

/// Empty if a GPU can be used. Otherwise why not, such as a build without CUDA or a driver that is too old.
const std::string& why_no_gpu();

/// A file's blocks start at multiples of this, as direct I/O needs.
inline constexpr std::size_t disk_alignment = 4096;

struct FileOptions {
  /// Where the first block starts: a multiple of disk_alignment. The bytes before it are the caller's.
  std::uint64_t offset = 0;
  /// Whether to bypass the page cache where the file system can.
  bool direct_io = true;
  /// Whether to claim the space now, where the file system can, so that a full disk shows at once.
  bool reserve = false;
};

class Storage {
 public:
  /// Zeroed memory, with each buffer on a page boundary. Without a GPU, ordinary memory stands in for device and
  /// pinned memory. Throws std::runtime_error if the memory cannot be allocated.
  static std::shared_ptr<Storage> allocate(Memory memory, Layout layout, int device = 0);

  /// The engine's own memory, one span for each buffer of the layout. `owner` is kept until the last transfer ends.
  /// Throws std::invalid_argument if a buffer is too small, or is not the kind of memory that is claimed.
  static std::shared_ptr<Storage> borrow(Memory memory, Layout layout, std::vector<std::span<std::byte>> buffers,
                                         std::shared_ptr<void> owner = nullptr);

  /// Blocks in a file, laid out as `layout.packed(layout.blocks(), disk_alignment)`. A missing file is created for its
  /// owner alone, a short one grows, and what it holds stays. Throws std::runtime_error if it cannot be used.
  static std::shared_ptr<Storage> open_file(const std::string& path, const Layout& layout,
                                            const FileOptions& options = {});

  virtual ~Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  /// The actual kind of memory. It is `ordinary` if device or pinned memory was asked for without a GPU.
  Memory memory() const { return memory_; }
  /// The CUDA device, for device memory.
  int device() const { return device_; }
  const Layout& layout() const { return layout_; }

  /// Where a region of a block lies: a device address for device memory.
  /// Throws std::out_of_range for a block or region that is not there, and std::invalid_argument on disk.
  std::span<std::byte> region(std::uint32_t block, std::size_t region) const;

  /// Whether this is a file that is read and written with direct I/O.
  virtual bool direct_io() const { return false; }

 protected:
  Storage(Memory memory, int device, Layout layout, std::vector<std::span<std::byte>> buffers);

 private:
  Memory memory_;
  int device_;
  Layout layout_;
  std::vector<std::span<std::byte>> buffers_;
};

}  // namespace kvatlas::gpu
