// Detects whether the ranks on one socket share one sequence of batch numbers.
//
// An engine numbers each rank's batches separately, but a ZMQ proxy in front of it may renumber them all in one
// sequence. Each rank's stream must then be given every batch, or it would take the other ranks' numbers for gaps.
#pragma once

#include <cstdint>
#include <optional>

namespace kvatlas {

class RankNumbering {
 public:
  /// Call it for each batch, with the number of ranks seen so far. Returns whether those ranks share one sequence.
  bool is_shared(std::uint64_t sequence, std::size_t ranks) {
    if (ranks > 1 && last_ && sequence != *last_ + 1) apart_ = true;
    last_ = sequence;
    return ranks > 1 && !apart_;
  }

 private:
  std::optional<std::uint64_t> last_;
  bool apart_ = false;
};

}  // namespace kvatlas
