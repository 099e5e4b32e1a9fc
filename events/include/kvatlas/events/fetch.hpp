// A fetch copies a prefix from a peer's cache into a worker's host tier. Routers order fetches, and block managers
// carry them out. docs/peers.md describes the whole.
#pragma once

#include <kvatlas/events/types.hpp>

#include <array>
#include <chrono>
#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

/// What a worker that exchanges blocks says about itself.
struct PeerInfo {
  /// Where its blocks can be had, signed with the fleet key. It is empty if the worker has no peers.
  std::string address;
  /// Two workers can exchange blocks only if this is equal. It stands for the key, the weights and the layout.
  std::uint64_t family = 0;
  /// It has a host tier for blocks to land in. Otherwise it only lends.
  bool fetches = false;
  friend bool operator==(const PeerInfo&, const PeerInfo&) = default;
};

struct FetchOrder {
  /// More would not fit in a NATS message.
  static constexpr std::size_t max_blocks = 120'000;

  /// The prefix, from its first block. Blocks that the worker already has are left out of the transfer.
  std::vector<LocalHash> blocks;
  /// One PeerInfo::address or more. Each is tried for what those before it did not supply.
  std::vector<std::string> sources;
  std::chrono::milliseconds timeout = std::chrono::seconds(10);
  /// Whether requests for this prefix wait for it. If not, they compute what has not arrived yet.
  bool awaited = true;
  friend bool operator==(const FetchOrder&, const FetchOrder&) = default;
};

/// How a fetch ended. The values are part of the wire format and of the peer protocol.
enum class FetchOutcome : std::uint8_t {
  complete,
  /// The source no longer holds the whole prefix.
  missing,
  /// The source has lent as much as it may, or the worker has too many fetches under way.
  busy,
  /// The worker's host tier is full of blocks in use.
  no_room,
  /// The worker was reset or stopped, or one of its ranks is away.
  cancelled,
  late,
  /// No connection could be made, or it broke.
  unreachable,
  /// A checksum differed, or the source did not keep to the protocol.
  damaged,
  wrong_key,
  /// The source has another model, other weights or another layout.
  wrong_identity,
  /// The source has restarted since it announced its address.
  wrong_epoch,
  wrong_version,
};

inline constexpr std::array<std::string_view, 12> fetch_outcome_names{
    "complete",    "missing", "busy",      "no_room",        "cancelled",   "late",
    "unreachable", "damaged", "wrong_key", "wrong_identity", "wrong_epoch", "wrong_version"};

constexpr std::string_view to_string(FetchOutcome outcome) {
  return fetch_outcome_names.at(static_cast<std::size_t>(outcome));
}

struct FetchResult {
  FetchOutcome outcome = FetchOutcome::complete;
  /// The blocks that arrived. They are kept whatever the outcome.
  std::uint32_t blocks = 0;
  std::chrono::microseconds took{};
  friend bool operator==(const FetchResult&, const FetchResult&) = default;
};

}  // namespace kvatlas
