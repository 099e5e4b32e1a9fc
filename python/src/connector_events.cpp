#include "connector_events.hpp"

#include <utility>

#include "bindings.hpp"
#include "blockmgr/group_tag.hpp"

namespace kvatlas::python {

ConnectorEvents::ConnectorEvents(const PublisherOptions& publishing, const OtherGroups& groups, bool keep)
    : keep_(keep), hybrid_(!groups.empty()) {
  if (publishing.nats.url.empty()) return;
  source.emplace(publishing);
  std::vector<CacheGroup> followed;
  for (const auto& [group, block_size, window] : groups) {
    if (!window) continue;
    followed_[group] = static_cast<std::uint32_t>(followed.size());
    followed.push_back({block_size, *window});
  }
  if (!followed.empty()) source->set_cache_groups(followed);
}

std::vector<Change> ConnectorEvents::take() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(changes_, {});
}

bool ConnectorEvents::has_changes() {
  const std::scoped_lock lock(mutex_);
  return !changes_.empty();
}

void ConnectorEvents::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  if (source) publish_stored(tier, parent, blocks);
  if (!keep_) return;
  std::vector<BlockName> names;
  for (const StoredBlock& block : blocks) names.push_back(block.name);
  note("stored", tier, names);
}

// Nothing follows another group's block, so only the last of a run can be one.
void ConnectorEvents::publish_stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  const auto tag = hybrid_ && !blocks.empty() ? blockmgr::GroupTag::of(blocks.back().local) : std::nullopt;
  const auto chain = blocks.first(blocks.size() - (tag ? 1 : 0));
  if (!chain.empty()) source->stored(tier, parent, chain);
  if (!tag) return;
  Announced& block = others_[static_cast<std::size_t>(tier)][blocks.back().name];
  const auto group = followed_.find(tag->group);
  if (group == followed_.end() || tag->shortfall != 0) return;
  block = {group->second, chain.empty() ? parent.value_or(BlockName{}) : chain.back().name};
  source->group_stored(tier, group->second, {&block.chain_block, 1});
}

void ConnectorEvents::stored_by_name(Tier tier, std::span<const BlockName> names) {
  if (source) source->stored_by_name(tier, names);
  note("stored", tier, names);
}

void ConnectorEvents::removed(Tier tier, std::span<const BlockName> names) {
  if (source) publish_removed(tier, names);
  note("removed", tier, names);
}

void ConnectorEvents::publish_removed(Tier tier, std::span<const BlockName> names) {
  auto& others = others_[static_cast<std::size_t>(tier)];
  if (others.empty()) return source->removed(tier, names);
  std::vector<BlockName> chain;
  for (const BlockName name : names) {
    const auto other = others.extract(name);
    if (!other) {
      chain.push_back(name);
    } else if (const Announced& block = other.mapped(); block.group) {
      source->group_removed(tier, *block.group, {&block.chain_block, 1});
    }
  }
  if (!chain.empty()) source->removed(tier, chain);
}

void ConnectorEvents::cleared() {
  if (source) source->cleared();
  others_ = {};
  for (const Tier tier : {Tier::host, Tier::disk}) note("cleared", tier, {});
}

void ConnectorEvents::note(const char* kind, Tier tier, std::span<const BlockName> names) {
  if (!keep_) return;
  const std::scoped_lock lock(mutex_);
  changes_.emplace_back(kind, tier, to_numbers(names));
}

}  // namespace kvatlas::python
