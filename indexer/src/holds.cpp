#include "holds.hpp"

#include <algorithm>

namespace kvatlas {

std::size_t Holds::position(Holder holder, std::uint32_t offset) const {
  const auto before = [&](const Hold& hold) {
    return hold.holder < holder || (hold.holder == holder && hold.end < offset);
  };
  return std::partition_point(holds_.begin(), holds_.end(), before) - holds_.begin();
}

void Holds::erase(std::size_t first, std::size_t last) {
  holds_.erase(holds_.begin() + static_cast<std::ptrdiff_t>(first), holds_.begin() + static_cast<std::ptrdiff_t>(last));
  if (holds_.capacity() > 4 * holds_.size() + 2 * held_inline) holds_.shrink_to_fit();
}

void Holds::add(Hold hold) {
  const std::size_t first = position(hold.holder, hold.begin);
  std::size_t last = first;
  for (; last < holds_.size() && holds_[last].holder == hold.holder && holds_[last].begin <= hold.end; ++last) {
    hold.begin = std::min(hold.begin, holds_[last].begin);
    hold.end = std::max(hold.end, holds_[last].end);
  }
  if (first == last) {
    holds_.insert(holds_.begin() + static_cast<std::ptrdiff_t>(first), hold);
  } else {
    holds_[first] = hold;
    erase(first + 1, last);
  }
}

void Holds::remove(Hold hold) {
  const std::size_t at = position(hold.holder, hold.end);
  Hold& whole = holds_[at];
  const Hold after{hold.holder, hold.end, whole.end};
  whole.end = hold.begin;
  if (whole.begin < whole.end) {
    if (after.begin < after.end) holds_.insert(holds_.begin() + static_cast<std::ptrdiff_t>(at) + 1, after);
  } else if (after.begin < after.end) {
    whole = after;
  } else {
    erase(at, at + 1);
  }
}

void Holds::remove_all(SourceSlot slot) {
  const std::size_t first = position(holder_of(slot, Tier::device), 0);
  std::size_t last = first;
  while (last < holds_.size() && slot_of(holds_[last].holder) == slot) ++last;
  erase(first, last);
}

bool Holds::overlaps(Hold hold) const {
  const std::size_t at = position(hold.holder, hold.begin + 1);
  return at < holds_.size() && holds_[at].holder == hold.holder && holds_[at].begin < hold.end;
}

}  // namespace kvatlas
