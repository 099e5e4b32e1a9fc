#include "tests/indexer/random_events.hpp"

#include <kvatlas/events/hashing.hpp>

#include <algorithm>

namespace kvatlas::test {

RandomEvents::RandomEvents(std::uint64_t seed) : random_(seed), tiers_(1 + below(tier_count)), aliases_(below(2) == 0) {
  const std::size_t longest = below(4) == 0 ? 40 : 6;
  for (std::size_t count = 2 + below(5); count > 0; --count) {
    std::vector<LocalHash> prompt;
    if (!prompts_.empty()) {
      prompt = prompts_[below(prompts_.size())];
      prompt.resize(below(prompt.size() + 1));
    }
    for (std::size_t more = 1 + below(longest); more > 0; --more) prompt.push_back(LocalHash{below(3)});
    prompts_.push_back(prompt);
  }
}

void RandomEvents::play_one(EventSink& sink) {
  const auto& prompt = prompts_[below(prompts_.size())];
  const std::uint64_t salt = aliases_ ? below(2) : 0;
  std::vector<BlockName> all;
  for (const SequenceHash hash : sequence_hashes(prompt, SequenceHash{salt})) all.push_back(name_of(hash));
  const std::size_t begin = below(2) == 0 ? 0 : below(prompt.size());
  const std::size_t end = below(2) == 0 ? prompt.size() : begin + 1 + below(prompt.size() - begin);
  std::vector<BlockName> names(&all[begin], all.data() + end);
  const auto tier = static_cast<Tier>(below(tiers_));

  const std::size_t choice = below(100);
  if (choice < 50) {
    std::optional<BlockName> parent;
    if (begin > 0) parent = all[begin - 1];
    if (choice == 0) parent = all[below(all.size())];
    if (choice == 1) names[below(names.size())] = all[below(all.size())];
    std::vector<StoredBlock> blocks;
    for (std::size_t at = 0; at < names.size(); ++at) blocks.push_back({names[at], prompt[begin + at]});
    sink.stored(tier, parent, blocks);
  } else if (choice < 57) {
    sink.stored_by_name(tier, names);
  } else if (choice < 99) {
    if (choice % 3 == 0) std::reverse(names.begin(), names.end());
    if (choice % 3 == 1) std::shuffle(names.begin(), names.end(), random_);
    if (choice % 4 == 0) names.resize(1);
    sink.removed(tier, names);
  } else {
    sink.cleared();
  }
}

}  // namespace kvatlas::test
