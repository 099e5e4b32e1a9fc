// The records of the peer protocol, which are sent as they lie in memory. docs/peer-protocol.md says in which order.
#pragma once

#include <kvatlas/blockmgr/seal.hpp>
#include <kvatlas/events/fetch.hpp>

#include <stdexcept>

#include "events/block_hashing.hpp"

namespace kvatlas::blockmgr::peer {

inline constexpr std::uint32_t protocol_version = 1;
inline constexpr std::size_t max_request_blocks = 64;
inline constexpr std::uint32_t max_metadata_bytes = 1 << 20;
/// Either end gives up if a handshake or one piece takes longer than this.
inline constexpr std::chrono::seconds stall_limit{2};

using Digest = std::array<unsigned char, 32>;

struct Hello {
  static constexpr std::uint64_t wants_tls = 1;

  std::array<char, 4> magic{'K', 'V', 'P', 'R'};
  std::uint32_t version = protocol_version;
  std::uint64_t flags = 0;
  std::array<std::uint64_t, 2> nonce{};
};

/// It is followed by a sequence hash for each block.
struct Request {
  static constexpr std::uint32_t reads_by_nixl = 1;

  std::uint64_t identity = 0;
  std::uint64_t epoch = 0;
  std::uint32_t flags = 0;
  std::uint32_t blocks = 0;
};

/// It is followed by NIXL's metadata, an Entry for each block, and then the blocks. One without blocks ends the reply.
struct Piece {
  /// The blocks do not follow. The client reads them with NIXL, and then sends one byte.
  static constexpr std::uint8_t by_nixl = 1;

  FetchOutcome outcome = FetchOutcome::complete;
  std::uint8_t flags = 0;
  std::uint16_t blocks = 0;
  std::uint32_t metadata_bytes = 0;
};

struct Entry {
  Seal seal;
  std::uint64_t checksum = 0;
  /// Where the block lies in the source's memory; 0 unless it is read with NIXL.
  std::uint64_t address = 0;
};

static_assert(sizeof(Hello) == 32 && sizeof(Request) == 24 && sizeof(Piece) == 8 && sizeof(Entry) == 32);

/// It binds the bytes to the block's name and seal.
inline std::uint64_t checksum_of(std::span<const std::byte> bytes, SequenceHash hash, const Seal& seal) {
  const std::array name{static_cast<std::uint64_t>(hash), seal.words[0], seal.words[1]};
  return hash_bytes({reinterpret_cast<const char*>(name.data()), sizeof name},
                    hash_bytes({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
}

/// The connection is of no further use.
class Error : public std::runtime_error {
 public:
  Error(FetchOutcome what_happened, const std::string& text) : std::runtime_error(text), outcome(what_happened) {}
  FetchOutcome outcome;
};

}  // namespace kvatlas::blockmgr::peer
