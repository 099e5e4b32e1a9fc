// An engine numbers each rank's batches apart. Behind a proxy that renumbers, the ranks on a socket count together,
// and each rank's stream must then be given every batch, or it would see gaps.
#pragma once

#include <cstdint>
#include <optional>

namespace kvatlas {

class RankNumbering {
 public:
  /// Takes each batch's number, with how many ranks have been heard. Says whether several ranks share the numbers.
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
