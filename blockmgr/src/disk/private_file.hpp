#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace kvatlas::blockmgr {

/// A file that only its owner can read, locked against other users of it for as long as this object lives. The lock
/// ends with the process, however that ends. A forked child has no share in it, and finds the file closed.
class PrivateFile {
 public:
  /// Creates it if it is missing. Throws std::runtime_error if it is locked, a link, or someone else's.
  explicit PrivateFile(std::string path);
  ~PrivateFile();
  PrivateFile(const PrivateFile&) = delete;
  PrivateFile& operator=(const PrivateFile&) = delete;

  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::uint64_t size() const;

  /// Leaves alone the part of `bytes` that cannot be read.
  void read(std::uint64_t offset, std::span<std::byte> bytes) const;
  /// False, with errno set, if not all was written.
  [[nodiscard]] bool write(std::uint64_t offset, std::span<const std::byte> bytes) const;
  /// Cuts a longer file to this size, durably. Throws std::runtime_error.
  void shrink(std::uint64_t bytes) const;

 private:
  std::string path_;
  int descriptor_ = -1;
};

/// Creates a folder for its owner alone, and its parents, unless it is there. Throws std::runtime_error.
void make_private_folder(const std::string& path);

}  // namespace kvatlas::blockmgr
