#include <algorithm>
#include <cstring>

#include "events/mix.hpp"
#include "run.hpp"

namespace kvatlas {
namespace {

/// A branch's offset in 12 bits, and then 20 bits of its first block's hash.
std::uint32_t key_of(std::uint32_t offset, LocalHash first) {
  return offset << 20 | static_cast<std::uint32_t>(mix(static_cast<std::uint64_t>(first)) >> 44);
}

struct alignas(8) Entry {
  bool is_empty() const { return key == 0 && run == Arena::Ref::none; }

  std::uint32_t key;
  Arena::Ref run;
};

/// It has no run and a key that no branch has, so a search passes over it.
constexpr Entry tombstone{~0U, Arena::Ref::none};

}  // namespace

/// A view of a table with linear probing. Its piece holds the number of slots, the slots, and then the writer's counts,
/// which in a large table are thus out of the way of lookups. At least one slot is empty.
class Branches::Table {
 public:
  struct Counts {
    std::uint32_t branches;
    /// With the tombstones.
    std::uint32_t used_slots;
  };

  Table(const Arena& arena, Arena::Ref ref) : head_(arena.at<std::uint64_t>(ref)), size_(*head_) {}

  static Arena::Ref make(std::size_t least_slots, Arena& arena) {
    const std::size_t bytes = Arena::in_grains((least_slots + 2) * sizeof(Entry));
    auto* const head = static_cast<std::uint64_t*>(std::memset(arena.take(bytes), 0, bytes));
    *head = bytes / sizeof(Entry) - 2;
    return Arena::ref_of(head);
  }
  void retire(TreeMemory& memory) const { memory.retire(head_, (size_ + 2) * sizeof(Entry)); }

  std::size_t size() const { return size_; }
  Counts& counts() const { return *reinterpret_cast<Counts*>(head_ + 1 + size_); }
  std::size_t home(std::uint32_t key) const { return (key * 0x9e3779b1U) * size_ >> 32; }
  std::size_t next(std::size_t at) const { return at + 1 == size_ ? 0 : at + 1; }
  Entry get(std::size_t at) const { return slot(at).load(std::memory_order_acquire); }

  void insert(Entry entry) const {
    std::size_t at = home(entry.key);
    while (get(at).run != Arena::Ref::none) at = next(at);
    counts().used_slots += get(at).is_empty() ? 1 : 0;
    ++counts().branches;
    slot(at).store(entry, std::memory_order_release);
  }

  void erase(Entry entry) const {
    std::size_t at = home(entry.key);
    while (get(at).run != entry.run) at = next(at);
    const bool ends_cluster = get(next(at)).is_empty();
    counts().used_slots -= ends_cluster ? 1 : 0;
    --counts().branches;
    slot(at).store(ends_cluster ? Entry{} : tombstone, std::memory_order_relaxed);
  }

 private:
  std::atomic_ref<Entry> slot(std::size_t at) const { return std::atomic_ref(reinterpret_cast<Entry*>(head_)[1 + at]); }

  std::uint64_t* head_;
  std::size_t size_;
};

Run* Branches::find(const Run& run, std::uint32_t offset, LocalHash local, const Arena& arena) const {
  if (const Arena::Ref ref = table_.load(std::memory_order_acquire); ref != Arena::Ref::none) {
    const Table table(arena, ref);
    const std::uint32_t key = key_of(offset, local);
    for (std::size_t at = table.home(key);; at = table.next(at)) {
      const Entry entry = table.get(at);
      if (entry.is_empty()) break;
      if (entry.key == key && *arena.at<Run>(entry.run)->locals(arena) == local) return arena.at<Run>(entry.run);
    }
  }
  const Arena::Ref ref = first();
  if (ref == Arena::Ref::none) return nullptr;
  Run* const branch = arena.at<Run>(ref);
  return branch->depth == run.depth + offset && *branch->locals(arena) == local ? branch : nullptr;
}

void Branches::rebuild(std::uint32_t count, TreeMemory& memory) {
  const Arena::Ref old = table_.load(std::memory_order_relaxed);
  const Arena::Ref made = count == 0 ? Arena::Ref::none : Table::make(std::size_t{count} * 5 / 3 + 1, memory.arena);
  if (old != Arena::Ref::none && made != Arena::Ref::none) {
    const Table from(memory.arena, old);
    const Table to(memory.arena, made);
    for (std::size_t at = 0; at < from.size(); ++at) {
      if (from.get(at).run != Arena::Ref::none) to.insert(from.get(at));
    }
  }
  table_.store(made, std::memory_order_release);
  if (old != Arena::Ref::none) Table(memory.arena, old).retire(memory);
}

void Branches::add(std::uint32_t offset, const Run& branch, TreeMemory& memory) {
  const Arena::Ref ref = Arena::ref_of(&branch);
  if (first() == Arena::Ref::none && !branch.starts_with_resume_point) {
    first_.store(ref, std::memory_order_release);
    return;
  }
  if (table_ == Arena::Ref::none) {
    rebuild(1, memory);
  } else if (const Table table(memory.arena, table_); table.counts().used_slots >= table.size() * 3 / 4) {
    rebuild(table.counts().branches + 1, memory);
  }
  Table(memory.arena, table_).insert({key_of(offset, *branch.locals(memory.arena)), ref});
}

void Branches::remove(std::uint32_t offset, const Run& branch, TreeMemory& memory) {
  const Arena::Ref ref = Arena::ref_of(&branch);
  if (first() == ref) {
    first_.store(Arena::Ref::none, std::memory_order_relaxed);
    return;
  }
  const Table table(memory.arena, table_);
  table.erase({key_of(offset, *branch.locals(memory.arena)), ref});
  if (table.counts().branches * std::size_t{8} < table.size()) rebuild(table.counts().branches, memory);
}

std::uint32_t Branches::last_offset(const Run& run, const Arena& arena) const {
  std::uint32_t last = first() == Arena::Ref::none ? 0 : arena.at<Run>(first())->depth - run.depth;
  if (table_ == Arena::Ref::none) return last;
  const Table table(arena, table_);
  for (std::size_t at = 0; at < table.size() && last < run.size; ++at) {
    if (const Entry entry = table.get(at); entry.run != Arena::Ref::none) last = std::max(last, entry.key >> 20);
  }
  return last;
}

}  // namespace kvatlas
