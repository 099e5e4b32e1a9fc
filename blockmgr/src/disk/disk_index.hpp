// Says which block lies in each place of a rank's block file, and with what checksum. docs/tiers.md has the format.
//
// A record is erased before its place is overwritten, and written after the bytes. Only clear() syncs the file:
// after a power cut, a record whose bytes did not reach the disk fails its checksum when it is read.
//
// Thread-safe.
#pragma once

#include <kvatlas/blockmgr/tier_storage.hpp>

#include "seal_file.hpp"

#include <mutex>

namespace kvatlas::blockmgr {

inline constexpr std::uint64_t disk_format_version = 1;

class DiskIndex {
 public:
  static constexpr std::size_t record_bytes = 48;

  /// Loads the undamaged records of the first `intact` places. A file of another version or identity starts empty.
  DiskIndex(const std::string& path, std::uint64_t identity, std::uint32_t capacity, std::uint64_t intact);

  /// From now on the blocks' seals are kept in this file. Call it before any other method.
  void keep_seals_in(const std::string& path) { seals_.emplace(path, static_cast<std::uint32_t>(records_.size())); }

  std::vector<SavedBlock> saved() const;

  /// The checksum of the block's bytes, or nothing if `place` does not hold this block.
  std::optional<std::uint64_t> checksum(BlockId place, const BlockKey& key) const;

  void erase(BlockId place);
  /// Erases the record if it is still this block's.
  void erase_damaged(BlockId place, const BlockKey& key);

  /// How many times clear() has been called. record() ignores a write that began in an earlier generation.
  std::uint64_t generation() const;
  void record(BlockId place, const BlockKey& key, std::uint64_t checksum, std::uint64_t generation, Seal seal = {});

  /// Throws std::runtime_error.
  void clear();

 private:
  struct Header;
  struct Record {
    /// Counts the writes from 1; 0 in an empty place.
    std::uint64_t serial = 0;
    std::uint64_t has_parent = 0;
    SequenceHash parent{};
    LocalHash local{};
    std::uint64_t data_checksum = 0;
    std::uint64_t checksum = 0;

    BlockKey key() const { return {has_parent != 0 ? std::optional(parent) : std::nullopt, local}; }
  };

  void load(std::uint64_t intact);
  void put(BlockId place, const Record& record);
  void write(std::uint64_t offset, std::span<const std::byte> bytes);

  mutable std::mutex mutex_;
  PrivateFile file_;
  std::optional<SealFile> seals_;
  std::uint64_t identity_;
  std::vector<Record> records_;
  std::uint64_t last_serial_ = 0;
  std::uint64_t generation_ = 0;
  bool warned_ = false;
};

}  // namespace kvatlas::blockmgr
