// Keeps the seals of a rank's blocks on disk, so that they can be found by seal and lent after a restart. docs/tiers.md
// has the format.
//
// The file is separate from the index, which a release without seals must still be able to read and write. Each entry
// is therefore bound to the checksum of one index record, and counts for no other. It is not thread-safe.
#pragma once

#include <kvatlas/blockmgr/seal.hpp>

#include "private_file.hpp"

namespace kvatlas::blockmgr {

class SealFile {
 public:
  /// A file of another version starts empty.
  SealFile(const std::string& path, std::uint32_t capacity);

  /// Empty unless the seal was written for this very record.
  Seal read(std::size_t place, std::uint64_t record_checksum) const;
  /// A write that fails only keeps the block from being lent after a restart.
  void write(std::size_t place, std::uint64_t record_checksum, Seal seal) const;

 private:
  PrivateFile file_;
};

}  // namespace kvatlas::blockmgr
