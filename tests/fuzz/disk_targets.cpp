// The disk tier's index, against a plain reading of its format in docs/tiers.md. The fuzzer sees the operands of
// comparisons, so it can make a checksum right: a record that no writer made may be a sound one.
#include <algorithm>
#include <array>

#include "blockmgr/src/disk/disk_index.hpp"
#include "events/block_hashing.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/support/files.hpp"

namespace kvatlas::fuzz {
namespace {

using blockmgr::DiskIndex;
using Words = std::array<std::uint64_t, 6>;

constexpr std::uint64_t identity = 1;
constexpr std::uint32_t capacity = 8;
constexpr std::uint32_t intact = 6;

struct Entries {
  Words header;
  std::array<Words, capacity> records;
};

Entries entries_of(std::string_view bytes) {
  Entries entries{};
  bytes.copy(reinterpret_cast<char*>(&entries), sizeof entries);
  return entries;
}

std::uint64_t checksum_of(const Words& words, std::uint64_t seed) {
  return hash_bytes({reinterpret_cast<const char*>(words.data()), 40}, seed);
}

std::string with_right_checksums(std::string_view bytes) {
  Entries entries = entries_of(bytes);
  entries.header[5] = checksum_of(entries.header, 0);
  for (std::uint64_t seed = identity; Words& record : entries.records) record[5] = checksum_of(record, seed++);
  return {reinterpret_cast<const char*>(&entries), sizeof entries};
}

/// Whether the index finds any block in these bytes.
bool read_and_compare(std::string_view bytes) {
  const Entries entries = entries_of(bytes);
  const Words& header = entries.header;
  const bool ours =
      bytes.starts_with("KVATLASD") && header[1] == 1 && header[2] == identity && header[5] == checksum_of(header, 0);

  const ScratchFile file(bytes);
  const DiskIndex index(file.path(), identity, capacity, intact);
  const std::vector<SavedBlock> saved = index.saved();
  std::size_t sound = 0;
  for (std::uint32_t place = 0; ours && place < intact; ++place) {
    const Words& record = entries.records[place];
    if (record[0] == 0 || record[5] != checksum_of(record, identity + place)) continue;
    ++sound;
    SavedBlock block{BlockId{place}, {std::nullopt, LocalHash{record[3]}}};
    if (record[1] != 0) block.key.parent = SequenceHash{record[2]};
    require(std::ranges::count(saved, block) == 1, "each sound record is read");
    require(index.checksum(block.id, block.key) == record[4], "a block keeps its checksum");
  }
  require(saved.size() == sound, "only sound records are read");
  const auto serial = [&](const SavedBlock& block) {
    return entries.records.at(static_cast<std::size_t>(block.id))[0];
  };
  require(std::ranges::is_sorted(saved, {}, serial), "blocks come in the order of their writes");
  return !saved.empty();
}

const Registration disk_index(
    "disk-index",
    [](std::string_view input) {
      read_and_compare(with_right_checksums(input));
      return read_and_compare(input);
    },
    [] {
      const ScratchFile file("");
      DiskIndex index(file.path(), identity, capacity, 0);
      for (const std::uint32_t place : {3, 0, 7}) {
        index.record(BlockId{place}, {SequenceHash{5}, LocalHash{place}}, 9, index.generation());
      }
      const std::string written = test::read_file(file.path());
      std::string damaged = written;
      damaged[DiskIndex::record_bytes + 24] ^= 1;
      return Seeds{written, damaged};
    });

}  // namespace
}  // namespace kvatlas::fuzz
