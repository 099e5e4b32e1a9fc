#include "event_scope.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

bool is_full_attention(std::string_view kind) {
  return kind == "full_attention" || kind == "mla_attention" || kind == "sink_full_attention";
}

}  // namespace

std::optional<Tier> tier_of_medium(std::string_view medium) {
  if (medium.empty() || medium == "GPU") return Tier::device;
  static constexpr std::pair<std::string_view, Tier> media[] = {
      {"GPU", Tier::device},     {"DEVICE", Tier::device},  {"CPU", Tier::host},  {"CPU_PINNED", Tier::host},
      {"CPU_TIER1", Tier::host}, {"CPU_TIER2", Tier::disk}, {"DISK", Tier::disk}, {"NVME", Tier::disk},
      {"STORAGE", Tier::disk},   {"EXTERNAL", Tier::disk}};
  const auto same_letter = [](char given, char upper) {
    return given == upper || (upper >= 'A' && given == upper + 32);
  };
  for (const auto& [name, tier] : media) {
    if (std::equal(medium.begin(), medium.end(), name.begin(), name.end(), same_letter)) return tier;
  }
  return std::nullopt;
}

std::optional<CacheGroup> window_or_state_group(const EngineEvent& event) {
  const std::string_view kind = event.group_kind;
  if (kind == "mamba") return CacheGroup{event.block_size, 0};
  if (kind == "sliding_window" || kind == "sliding_window_mla" || (kind.empty() && event.sliding_window)) {
    return CacheGroup{event.block_size, event.sliding_window.value_or(0)};
  }
  return std::nullopt;
}

bool in_full_attention_group(const EngineEvent& event, Tier tier, NormaliserState& state) {
  const bool described = !event.group_kind.empty() || event.sliding_window;
  const bool described_as_full = is_full_attention(event.group_kind);
  if (!event.group) return !described || described_as_full;
  const std::uint32_t group = *event.group;
  if (group >= NormaliserState::max_cache_groups) return false;
  if (described) {
    state.full_attention_groups[group] = described_as_full;
    state.other_groups[group] = !described_as_full;
  }
  if (state.full_attention_groups[group]) return true;
  // Of groups that nothing describes, the first is the main one, unless it leaves blocks or tokens out.
  if (event.type == EngineEvent::Type::stored && tier == Tier::device &&
      (event.tokens.empty() || event.tokens.size() > event.names.size() * event.block_size)) {
    state.other_groups[group] = true;
  }
  return group == 0 && !state.other_groups[group] && state.full_attention_groups.none();
}

}  // namespace kvatlas
