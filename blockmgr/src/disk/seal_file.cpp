#include "seal_file.hpp"

#include <tuple>

#include "events/block_hashing.hpp"

namespace kvatlas::blockmgr {
namespace {

struct Header {
  std::array<char, 8> magic{'K', 'V', 'A', 'T', 'L', 'A', 'S', 'S'};
  std::uint64_t version = 1;
  std::uint64_t reserved = 0;
  friend bool operator==(const Header&, const Header&) = default;
};

struct Entry {
  Seal seal;
  std::uint64_t checksum = 0;
};
static_assert(sizeof(Header) == sizeof(Entry));

std::uint64_t offset_of(std::size_t place) { return (place + 1) * sizeof(Entry); }

std::uint64_t checksum_of(const Seal& seal, std::uint64_t record_checksum) {
  return hash_bytes({reinterpret_cast<const char*>(&seal), sizeof seal}, record_checksum);
}

}  // namespace

SealFile::SealFile(const std::string& path, std::uint32_t capacity) : file_(path) {
  const Header wanted;
  Header found{.magic = {}};
  file_.read(0, std::as_writable_bytes(std::span(&found, 1)));
  file_.shrink(found == wanted ? offset_of(capacity) : 0);
  std::ignore = file_.write(0, std::as_bytes(std::span(&wanted, 1)));
}

Seal SealFile::read(std::size_t place, std::uint64_t record_checksum) const {
  Entry entry;
  file_.read(offset_of(place), std::as_writable_bytes(std::span(&entry, 1)));
  return entry.checksum == checksum_of(entry.seal, record_checksum) ? entry.seal : Seal{};
}

void SealFile::write(std::size_t place, std::uint64_t record_checksum, Seal seal) const {
  const Entry entry{seal, checksum_of(seal, record_checksum)};
  std::ignore = file_.write(offset_of(place), std::as_bytes(std::span(&entry, 1)));
}

}  // namespace kvatlas::blockmgr
