// What one replica tells the others. The format is described in docs/operations.md.
#pragma once

#include "routing/fleet.hpp"
#include "routing/select/decision.hpp"

namespace kvatlas {

inline constexpr std::uint64_t max_drain_stamp = std::uint64_t{1} << 62;

struct ReplicaReport {
  struct Entry {
    SourceKey key;
    Load load;
    DrainMark drain;

    friend bool operator==(const Entry&, const Entry&) = default;
  };

  std::string replica;
  /// A report that is too large for one message is cut into parts, each of which replaces only its namesake.
  std::uint32_t part = 0;
  std::vector<Entry> entries;
};

std::string encode(const ReplicaReport& report);
/// Throws DecodeError.
ReplicaReport decode_replica_report(std::string_view bytes);

}  // namespace kvatlas
