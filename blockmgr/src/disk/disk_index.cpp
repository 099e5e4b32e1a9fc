#include "disk_index.hpp"

#include "base/log.hpp"
#include "events/block_hashing.hpp"

#include <algorithm>
#include <array>
#include <system_error>
#include <utility>

namespace kvatlas::blockmgr {

struct DiskIndex::Header {
  std::array<char, 8> magic{'K', 'V', 'A', 'T', 'L', 'A', 'S', 'D'};
  std::uint64_t version = disk_format_version;
  std::uint64_t identity = 0;
  std::array<std::uint64_t, 2> reserved{};
  std::uint64_t checksum = 0;
};

namespace {

/// Of all but the last word, which holds it.
template <typename Entry>
std::uint64_t checksum_of(const Entry& entry, std::uint64_t seed) {
  static_assert(sizeof entry == DiskIndex::record_bytes);
  return hash_bytes({reinterpret_cast<const char*>(&entry), sizeof entry - sizeof entry.checksum}, seed);
}

/// The header takes the room of one record.
constexpr std::uint64_t offset_of(std::uint64_t place) { return (place + 1) * DiskIndex::record_bytes; }

}  // namespace

DiskIndex::DiskIndex(const std::string& path, std::uint64_t identity, std::uint32_t capacity, std::uint64_t intact)
    : file_(path), identity_(identity), records_(capacity) {
  Header wanted{.identity = identity};
  wanted.checksum = checksum_of(wanted, 0);
  Header found{.magic = {}};
  file_.read(0, std::as_writable_bytes(std::span(&found, 1)));
  const char* problem = found.magic != wanted.magic               ? "is damaged"
                        : found.version != wanted.version         ? "is in another version of the format"
                        : found.checksum != checksum_of(found, 0) ? "is damaged"
                        : found.identity != identity ? "belongs to another model, revision, layout or number of ranks"
                                                     : nullptr;
  if (problem == nullptr) {
    load(std::min<std::uint64_t>(intact, capacity));
    return;
  }
  if (file_.size() > 0) log::warn("{} {}, so the disk tier starts empty", path, problem);
  file_.shrink(0);
  write(0, std::as_bytes(std::span(&wanted, 1)));
}

void DiskIndex::load(std::uint64_t intact) {
  file_.shrink(offset_of(intact));
  file_.read(offset_of(0), std::as_writable_bytes(std::span(records_)));
  std::size_t damaged = 0;
  for (std::size_t place = 0; place < intact; ++place) {
    Record& record = records_[place];
    if (record.serial != 0 && record.checksum != checksum_of(record, identity_ + place)) {
      put(static_cast<BlockId>(place), {});
      ++damaged;
    }
    last_serial_ = std::max(last_serial_, record.serial);
  }
  if (damaged > 0) log::warn("{} records of {} are damaged, so their blocks are forgotten", damaged, file_.path());
}

std::vector<SavedBlock> DiskIndex::saved() const {
  const std::scoped_lock lock(mutex_);
  std::vector<SavedBlock> blocks;
  for (std::size_t place = 0; place < records_.size(); ++place) {
    const Record& record = records_[place];
    if (record.serial == 0) continue;
    blocks.push_back(
        {static_cast<BlockId>(place), record.key(), seals_ ? seals_->read(place, record.checksum) : Seal{}});
  }
  std::ranges::sort(blocks, {},
                    [&](const SavedBlock& block) { return records_[static_cast<std::size_t>(block.id)].serial; });
  return blocks;
}

std::optional<std::uint64_t> DiskIndex::checksum(BlockId place, const BlockKey& key) const {
  const std::scoped_lock lock(mutex_);
  const Record& record = records_.at(static_cast<std::size_t>(place));
  return record.serial != 0 && record.key() == key ? std::optional(record.data_checksum) : std::nullopt;
}

void DiskIndex::erase(BlockId place) {
  const std::scoped_lock lock(mutex_);
  if (records_.at(static_cast<std::size_t>(place)).serial != 0) put(place, {});
}

void DiskIndex::erase_damaged(BlockId place, const BlockKey& key) {
  const std::scoped_lock lock(mutex_);
  if (records_.at(static_cast<std::size_t>(place)).key() == key) put(place, {});
}

std::uint64_t DiskIndex::generation() const {
  const std::scoped_lock lock(mutex_);
  return generation_;
}

void DiskIndex::record(BlockId place, const BlockKey& key, std::uint64_t checksum, std::uint64_t generation,
                       Seal seal) {
  const std::scoped_lock lock(mutex_);
  if (generation != generation_) return;
  Record record{++last_serial_, key.parent ? 1U : 0U, key.parent.value_or(SequenceHash{}), key.local, checksum};
  record.checksum = checksum_of(record, identity_ + static_cast<std::uint64_t>(place));
  if (seals_ && seal) seals_->write(static_cast<std::size_t>(place), record.checksum, seal);
  put(place, record);
}

void DiskIndex::clear() {
  const std::scoped_lock lock(mutex_);
  ++generation_;
  std::ranges::fill(records_, Record{});
  file_.shrink(offset_of(0));
}

void DiskIndex::put(BlockId place, const Record& record) {
  records_.at(static_cast<std::size_t>(place)) = record;
  write(offset_of(static_cast<std::uint64_t>(place)), std::as_bytes(std::span(&record, 1)));
}

// This run goes by the records in memory, and the next checks every block, so a failure costs only hits.
void DiskIndex::write(std::uint64_t offset, std::span<const std::byte> bytes) {
  if (file_.write(offset, bytes) || std::exchange(warned_, true)) return;
  log::warn("cannot write {}, so some blocks will not survive a restart: {}", file_.path(),
            std::generic_category().message(errno));
}

}  // namespace kvatlas::blockmgr
