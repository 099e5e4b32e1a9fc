// Keeps a disk tier from filling its disk. The tier's file is sparse, so it grows whenever a slot is first written.
// Every method is thread-safe.
#pragma once

#include <atomic>

#include "private_file.hpp"

namespace kvatlas::blockmgr {

class DiskSpace {
 public:
  /// The tier leaves a twentieth of the disk free, but no more than this.
  static constexpr std::uint64_t max_margin_bytes = 2'000'000'000;

  /// The room that one copy may use. It counts as taken until the copy has ended and this object is destroyed, because
  /// the file system does not show it before.
  class Claim {
   public:
    explicit Claim(DiskSpace& space);
    ~Claim() { space_.claimed_bytes_ -= bytes_; }
    Claim(const Claim&) = delete;
    Claim& operator=(const Claim&) = delete;

    /// False if writing this slot would make the file grow into the margin.
    bool add(std::uint32_t slot);

   private:
    DiskSpace& space_;
    std::uint64_t room_bytes_;
    std::uint64_t bytes_ = 0;
  };

  /// `file` must outlive this object.
  DiskSpace(const PrivateFile& file, std::uint64_t slot_bytes) : file_(file), slot_bytes_(slot_bytes) {}

  /// Warns if the disk has no room for the files of `ranks` ranks with this many slots each.
  void warn_if_too_small(std::uint32_t slots, std::uint32_t ranks) const;

 private:
  /// The disk's free bytes beyond the margin.
  std::uint64_t room_bytes() const;

  const PrivateFile& file_;
  const std::uint64_t slot_bytes_;
  std::atomic<std::uint64_t> claimed_bytes_{0};
};

}  // namespace kvatlas::blockmgr
