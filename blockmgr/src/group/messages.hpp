// The messages between a leader and its workers. Each is one msgpack array that starts with the protocol's version.
// Both ends must come from the same release.
#pragma once

#include "blockmgr/peer_port.hpp"

#include <array>
#include <chrono>
#include <string_view>

namespace kvatlas::blockmgr {

inline constexpr std::uint32_t group_protocol_version = 3;
inline constexpr std::chrono::milliseconds status_interval{100};

/// A time on a worker's steady clock, which cannot be compared with any other process's.
using WorkerTime = std::chrono::nanoseconds;

/// From the leader.
struct Command {
  enum class Kind : std::uint8_t { copy, list_saved, clear, loan, refusal };

  Kind kind = Kind::copy;
  /// Ascending from 1. A loan has the number that the worker gave it.
  std::uint64_t id = 0;
  /// A copy must not begin after this.
  WorkerTime expiry{};
  CopyOrder order;
  /// Why the worker is refused.
  std::string text;
  /// Without its pins, which stay with the leader.
  Loan loan;
};

/// From a worker: its state, and perhaps the answer to a command.
struct Report {
  std::string group;
  std::uint32_t rank = 0;
  std::uint32_t ranks = 0;
  std::array<std::uint32_t, tier_count> capacity{};
  WorkerTime now{};
  /// The lowest id among the copies under way; 0 if there is none.
  std::uint64_t oldest_copy = 0;

  /// The command that this answers; 0 if none.
  std::uint64_t answers = 0;
  CopyResult result;
  std::vector<SavedBlock> saved;

  PeerInfo peer;
  /// The numbers of the loans that it has asked for and still needs. The leader ends all others, so a lost message
  /// cannot leave blocks pinned.
  std::vector<std::uint64_t> loans;
  /// If it is not empty, the last of those loans is new, and is for these blocks.
  std::vector<SequenceHash> wanted;
};

std::string encode(const Command& command);
std::string encode(const Report& report);

/// Both throw DecodeError.
Command decode_command(std::string_view bytes);
Report decode_report(std::string_view bytes);

}  // namespace kvatlas::blockmgr
