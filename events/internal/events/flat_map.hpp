// The hash table for hot paths, with a hash that spreads any 64-bit key. Names may be small consecutive numbers.
#pragma once

#include <tsl/robin_map.h>
#include <tsl/robin_set.h>

#include <utility>

#include "events/mix.hpp"

namespace kvatlas {

struct MixHash {
  template <typename Key>
  std::size_t operator()(const Key& key) const {
    if constexpr (requires { key.hash(); }) {
      return key.hash();
    } else {
      return mix(static_cast<std::uint64_t>(key));
    }
  }
};

/// A key is an integer, an enumeration, or has a hash() method. An insertion or erasure invalidates iterators.
template <typename Key, typename Value>
using FlatMap = tsl::robin_map<Key, Value, MixHash>;
template <typename Key>
using FlatSet = tsl::robin_set<Key, MixHash>;

template <typename Key, typename Value>
std::size_t memory_of(const FlatMap<Key, Value>& map) {
  return map.bucket_count() * (sizeof(std::pair<Key, Value>) + sizeof(std::uint64_t));
}

/// Gives memory back once a table is mostly empty.
template <typename Table>
void shrink_if_sparse(Table& table) {
  if (table.bucket_count() > 64 && table.size() * 16 < table.bucket_count()) table.rehash(table.size() * 4);
}

}  // namespace kvatlas
