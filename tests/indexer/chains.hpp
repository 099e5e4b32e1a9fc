// Events written as letters: each letter is one block, and is both its name and its local hash.
#pragma once

#include <kvatlas/indexer/index.hpp>

#include <algorithm>
#include <string_view>

namespace kvatlas::test {

inline std::vector<LocalHash> prompt_of(std::string_view letters) {
  std::vector<LocalHash> hashes;
  for (const char letter : letters) hashes.push_back(static_cast<LocalHash>(letter));
  return hashes;
}

inline std::vector<BlockName> names_of(std::string_view letters) {
  std::vector<BlockName> names;
  for (const char letter : letters) names.push_back(static_cast<BlockName>(letter));
  return names;
}

inline void store(EventSink& sink, std::string_view letters, char under = 0, Tier tier = Tier::device) {
  std::vector<StoredBlock> blocks;
  for (const char letter : letters) blocks.push_back({static_cast<BlockName>(letter), static_cast<LocalHash>(letter)});
  sink.stored(tier, under == 0 ? std::nullopt : std::optional(static_cast<BlockName>(under)), blocks);
}

inline void remove(EventSink& sink, std::string_view letters, Tier tier = Tier::device) {
  sink.removed(tier, names_of(letters));
}

/// One source's match, which is all zeros if the index left it out.
inline Match match_of(const Index& index, SourceId id, std::span<const LocalHash> prompt) {
  std::vector<Match> matches;
  index.match(prompt, matches);
  const auto found = std::ranges::find(matches, id, &Match::source);
  return found == matches.end() ? Match{id} : *found;
}

/// A chain that shares nothing with one of another number.
inline std::vector<StoredBlock> numbered_chain(std::uint64_t number, std::size_t length) {
  std::vector<StoredBlock> blocks(length);
  for (std::uint64_t at = 0; at < length; ++at)
    blocks[at] = {BlockName{number << 24 | at}, LocalHash{number << 24 | at}};
  return blocks;
}

inline std::vector<LocalHash> prompt_of(std::span<const StoredBlock> blocks) {
  std::vector<LocalHash> hashes;
  for (const StoredBlock& block : blocks) hashes.push_back(block.local);
  return hashes;
}

inline std::vector<BlockName> names_of(std::span<const StoredBlock> blocks) {
  std::vector<BlockName> names;
  for (const StoredBlock& block : blocks) names.push_back(block.name);
  return names;
}

}  // namespace kvatlas::test
