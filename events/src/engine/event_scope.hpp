// Which of an engine's events concern the cache that serves prefixes.
#pragma once

#include "engine_event.hpp"
#include "events/engine/normaliser_state.hpp"

namespace kvatlas {

/// The tier that an engine's `medium` means, in any case of letters. No medium is the device.
std::optional<Tier> tier_of_medium(std::string_view medium);

/// Whether the event's cache group is one of full attention, or it has no group. Stores teach `state` the kinds.
bool in_full_attention_group(const EngineEvent& event, Tier tier, NormaliserState& state);

}  // namespace kvatlas
