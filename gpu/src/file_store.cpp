#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>
#include <system_error>

#include "alignment.hpp"
#include "gpu/back_ends.hpp"

namespace kvatlas::gpu {
namespace {

class FileStore final : public BlockStore {
 public:
  FileStore(std::string path, const Layout& layout, std::uint64_t offset)
      : BlockStore(layout), path_(std::move(path)), offset_(offset) {
    descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (descriptor_ < 0) fail("open");
  }

  ~FileStore() override { close(descriptor_); }

  void prepare(const FileOptions& options) {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0) fail("examine");
    if (!S_ISREG(status.st_mode)) throw std::runtime_error(path_ + " is not a regular file");
    const off_t end = position(layout().blocks());
    if (options.reserve && fallocate(descriptor_, 0, 0, end) != 0 && errno != EOPNOTSUPP) {
      const int cause = errno;
      // A failed claim keeps what it got, which would leave the disk full.
      [[maybe_unused]] const int ignored = ftruncate(descriptor_, status.st_size);
      fail(fmt::format("reserve {} bytes for", end), cause);
    }
    if (status.st_size < end && ftruncate(descriptor_, end) != 0) fail(fmt::format("make room for {} bytes in", end));
    if (options.direct_io) direct_ = fcntl(descriptor_, F_SETFL, O_DIRECT) == 0;
  }

  bool direct_io() const override { return direct_; }

  void read(std::uint32_t block, std::byte* slot) override {
    move_all(::pread, "read", block, slot, {0, slot_bytes()});
  }

  void write(std::uint32_t block, const std::byte* slot, ContentRange range) override {
    if (range.size() == layout().block_bytes()) return move_all(::pwrite, "write", block, slot, {0, slot_bytes()});

    // Direct I/O moves whole pages, and the pages at either end may hold layers that another transfer is writing.
    const ContentRange pages{range.begin / disk_alignment * disk_alignment, round_up(range.end, disk_alignment)};
    std::vector<std::byte> memory(pages.size() + disk_alignment);
    std::byte* merged = round_up(memory.data(), disk_alignment);
    const std::lock_guard lock(partial_writes_[block % partial_writes_.size()]);
    if (pages.size() != range.size()) move_all(::pread, "read", block, merged, pages);
    std::memcpy(merged + (range.begin - pages.begin), slot + range.begin, range.size());
    move_all(::pwrite, "write", block, merged, pages);
  }

 private:
  [[noreturn]] void fail(const std::string& action, int cause = errno) const {
    throw std::system_error(cause, std::generic_category(), fmt::format("cannot {} {}", action, path_));
  }

  off_t position(std::uint32_t block) const { return static_cast<off_t>(offset_ + block * slot_bytes()); }

  template <typename Call, typename Byte>
  void move_all(Call call, const char* verb, std::uint32_t block, Byte* memory, ContentRange range) {
    for (std::size_t done = 0; done < range.size();) {
      const bool direct = direct_;
      const auto at = position(block) + static_cast<off_t>(range.begin + done);
      const ssize_t count = call(descriptor_, memory + done, range.size() - done, at);
      if (count > 0) {
        done += static_cast<std::size_t>(count);
      } else if (count == 0) {
        throw std::runtime_error(fmt::format("cannot {} block {} of {}: the file is truncated", verb, block, path_));
      } else if (const int cause = errno; cause == EINVAL && direct && done > 0) {
        throw std::runtime_error(fmt::format("cannot {} block {} of {}: only a part of it fits", verb, block, path_));
      } else if (cause == EINVAL && direct && fcntl(descriptor_, F_SETFL, 0) == 0) {
        direct_ = false;  // some file systems accept the flag and then refuse the I/O
      } else if (cause != EINTR) {
        fail(fmt::format("{} block {} of", verb, block), cause);
      }
    }
  }

  std::string path_;
  std::uint64_t offset_;
  int descriptor_;
  std::atomic<bool> direct_ = false;
  std::array<std::mutex, 64> partial_writes_;
};

}  // namespace

std::shared_ptr<Storage> Storage::open_file(const std::string& path, const Layout& layout, const FileOptions& options) {
  if (options.offset % disk_alignment || options.offset > INT64_MAX / 2) {
    throw std::invalid_argument(fmt::format("the offset in {} must be a multiple of {} within a file, not {}", path,
                                            disk_alignment, options.offset));
  }
  auto store = std::make_shared<FileStore>(path, layout, options.offset);
  store->prepare(options);
  return store;
}

}  // namespace kvatlas::gpu
