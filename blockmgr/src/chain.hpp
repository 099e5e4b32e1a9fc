#pragma once

#include <kvatlas/blockmgr/seal.hpp>

#include <algorithm>

namespace kvatlas::blockmgr {

/// Consecutive blocks of a chain.
struct Run {
  std::optional<SequenceHash> parent;
  std::span<const LocalHash> locals;
  std::span<const SequenceHash> hashes;
  /// Empty unless the blocks are sealed.
  std::span<const Seal> seals;

  Seal seal(std::size_t block) const { return block < seals.size() ? seals[block] : Seal{}; }
};

/// A block of another cache group, which hangs from a block of the chain.
struct Leaf {
  /// That block's position in the chain.
  std::size_t parent = 0;
  LocalHash local{};
  SequenceHash hash{};
};

/// A request's whole blocks, from its first.
struct Chain {
  std::vector<LocalHash> locals;
  std::vector<SequenceHash> hashes;
  /// The blocks beyond its end have no seal.
  std::vector<Seal> seals;

  std::size_t size() const { return hashes.size(); }
  Seal seal(std::size_t block) const { return block < seals.size() ? seals[block] : Seal{}; }

  void append(std::span<const LocalHash> more) {
    locals.insert(locals.end(), more.begin(), more.end());
    hash_new_locals();
  }

  /// Brings `hashes` up to the length of `locals`.
  void hash_new_locals() {
    std::size_t next = hashes.size();
    std::optional<SequenceHash> parent = parent_of(next);
    hashes.resize(locals.size());
    for (; next < hashes.size(); ++next) parent = hashes[next] = sequence_hash(parent, locals[next]);
  }

  void truncate(std::size_t blocks) {
    locals.resize(blocks);
    hashes.resize(blocks);
    seals.resize(std::min(seals.size(), blocks));
  }

  Run run(std::size_t first, std::size_t end) const {
    return {parent_of(first), std::span(locals).subspan(first, end - first),
            std::span(hashes).subspan(first, end - first), std::span(seals).subspan(std::min(first, seals.size()))};
  }

 private:
  std::optional<SequenceHash> parent_of(std::size_t block) const {
    return block == 0 ? std::nullopt : std::optional(hashes[block - 1]);
  }
};

}  // namespace kvatlas::blockmgr
