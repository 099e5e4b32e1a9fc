// Remembers the blocks that an engine stored most recently. An offloading connector may store several of them as one
// larger block, and announce it only by the hash of the last one. This class finds the others. It is not thread-safe.
#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

namespace kvatlas {

class RecentBlocks {
 public:
  static constexpr std::size_t capacity = 8192;

  void add(std::optional<BlockName> parent, std::span<const StoredBlock> blocks);

  /// Fills `locals` with the chain that ends at `last`, and `parent` with what it follows. False if any is forgotten.
  bool chain(BlockName last, std::span<LocalHash> locals, std::optional<BlockName>& parent);

 private:
  struct Entry {
    StoredBlock block;
    /// The block's own name if it starts a prompt.
    BlockName parent;
  };

  void index_new_entries();

  std::vector<Entry> ring_;
  std::uint64_t added_ = 0;
  /// Maps names to slots of the ring. It is built on demand, because most engines never need it, and may point at slots
  /// that have since been overwritten.
  std::unordered_map<BlockName, std::size_t> slots_;
  std::uint64_t indexed_ = 0;
};

}  // namespace kvatlas
