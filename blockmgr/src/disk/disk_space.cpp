#include "disk_space.hpp"

#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/log.hpp"

namespace kvatlas::blockmgr {
namespace {

constexpr std::uint64_t unlimited = std::uint64_t{1} << 62;

std::uint64_t allocated_bytes(const std::string& path) {
  constexpr std::uint64_t stat_block_bytes = 512;
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? static_cast<std::uint64_t>(status.st_blocks) * stat_block_bytes : 0;
}

double gigabytes(std::uint64_t bytes) { return static_cast<double>(bytes) / 1e9; }

}  // namespace

std::uint64_t DiskSpace::room_bytes() const {
  struct statvfs disk{};
  // Some file systems, such as ramfs, have no size.
  if (fstatvfs(file_.descriptor(), &disk) != 0 || disk.f_blocks == 0) return unlimited;
  const std::uint64_t free = std::uint64_t{disk.f_bavail} * disk.f_frsize;
  return free - std::min({free, std::uint64_t{disk.f_blocks} * disk.f_frsize / 20, max_margin_bytes});
}

void DiskSpace::warn_if_too_small(std::uint32_t slots, std::uint32_t ranks) const {
  const std::string folder = std::filesystem::path(file_.path()).parent_path();
  const std::uint64_t wanted = slots * slot_bytes_;
  const std::uint64_t room = room_bytes();
  std::uint64_t used_by_all = 0;
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    used_by_all += allocated_bytes(fmt::format("{}/rank-{}.blocks", folder, rank));
  }
  if (wanted * ranks <= room + used_by_all) return;
  const bool fits_alone = wanted <= room + allocated_bytes(file_.path());
  log::warn(
      "the disk tier is larger than its disk{}: it is set to {:.4g} GB, and {} has room for {:.4g} GB. It will stop "
      "growing there; make it smaller, or free some space",
      fits_alone ? ", if all its ranks share that" : "", gigabytes(wanted * ranks), folder,
      gigabytes(room + used_by_all));
}

DiskSpace::Claim::Claim(DiskSpace& space) : space_(space), room_bytes_(space.room_bytes()) {}

bool DiskSpace::Claim::add(std::uint32_t slot) {
  const std::uint64_t size = space_.slot_bytes_;
  // This finds data at once, whereas a search for the next hole may read the map of the whole file.
  const auto last_byte = static_cast<off_t>((slot + std::uint64_t{1}) * size - 1);
  if (lseek(space_.file_.descriptor(), last_byte, SEEK_DATA) == last_byte) return true;
  if (space_.claimed_bytes_ + size > room_bytes_) return false;
  space_.claimed_bytes_ += size;
  bytes_ += size;
  return true;
}

}  // namespace kvatlas::blockmgr
