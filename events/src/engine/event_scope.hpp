// Decides which of an engine's events concern its prefix cache, and which tier.
#pragma once

#include "engine_event.hpp"
#include "events/engine/normaliser_state.hpp"

namespace kvatlas {

/// Returns the tier that an event's `medium` names, ignoring case. An empty medium means the device.
std::optional<Tier> tier_of_medium(std::string_view medium);

/// Describes the event's cache group, if the event says that it is of sliding-window or Mamba layers.
std::optional<CacheGroup> window_or_state_group(const EngineEvent& event);

/// Returns whether the event's KV cache group uses full attention, or the event names no group. A store also records
/// its group's kind in `state`.
bool in_full_attention_group(const EngineEvent& event, Tier tier, NormaliserState& state);

}  // namespace kvatlas
