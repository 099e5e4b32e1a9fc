#include "holds.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

/// The holder's first stretch that ends at or after `offset`, or where one would go.
std::size_t position(std::span<const Hold> holds, Holder holder, std::uint32_t offset) {
  const auto before = [&](const Hold& hold) {
    return hold.holder < holder || (hold.holder == holder && hold.end < offset);
  };
  return std::partition_point(holds.begin(), holds.end(), before) - holds.begin();
}

}  // namespace

void Holds::splice(std::span<const Hold> old, std::size_t first, std::size_t last, std::span<const Hold> with,
                   TreeMemory& memory) {
  const auto count = static_cast<std::uint32_t>(old.size() - (last - first) + with.size());
  Word word{is_list | count, Arena::Ref::none};
  if (count == 1) {
    word = std::bit_cast<Word>(first > 0 ? old.front() : with.empty() ? old.back() : with.front());
  } else if (count > 1) {
    auto* const list = static_cast<Hold*>(memory.arena.take(Arena::in_grains(count * sizeof(Hold))));
    std::ranges::copy(old.subspan(last), std::ranges::copy(with, std::ranges::copy(old.first(first), list).out).out);
    word.list = Arena::ref_of(list);
  }
  word_.store(word, std::memory_order_release);
  if (old.size() > 1) memory.retire(const_cast<Hold*>(old.data()), Arena::in_grains(old.size_bytes()));
}

void Holds::add(Hold hold, TreeMemory& memory) {
  Hold only;
  const std::span<const Hold> holds = all(memory.arena, only);
  const std::size_t first = position(holds, hold.holder, hold.begin);
  std::size_t last = first;
  for (; last < holds.size() && holds[last].holder == hold.holder && holds[last].begin <= hold.end; ++last) {
    hold.begin = std::min(hold.begin, holds[last].begin);
    hold.end = std::max(hold.end, holds[last].end);
  }
  splice(holds, first, last, {&hold, 1}, memory);
}

void Holds::remove(Hold hold, TreeMemory& memory) {
  Hold only;
  const std::span<const Hold> holds = all(memory.arena, only);
  const std::size_t at = position(holds, hold.holder, hold.end);
  std::array<Hold, 2> rest;
  std::size_t count = 0;
  if (holds[at].begin < hold.begin) rest[count++] = {hold.holder, holds[at].begin, hold.begin};
  if (hold.end < holds[at].end) rest[count++] = {hold.holder, hold.end, holds[at].end};
  splice(holds, at, at + 1, {rest.data(), count}, memory);
}

void Holds::remove_all(SourceSlot slot, TreeMemory& memory) {
  Hold only;
  const std::span<const Hold> holds = all(memory.arena, only);
  const std::size_t first = position(holds, holder_of(slot, Tier::device), 0);
  std::size_t last = first;
  while (last < holds.size() && slot_of(holds[last].holder) == slot) ++last;
  splice(holds, first, last, {}, memory);
}

bool Holds::overlaps(Hold hold, const Arena& arena) const {
  Hold only;
  const std::span<const Hold> holds = all(arena, only);
  const std::size_t at = position(holds, hold.holder, hold.begin + 1);
  return at < holds.size() && holds[at].holder == hold.holder && holds[at].begin < hold.end;
}

}  // namespace kvatlas
