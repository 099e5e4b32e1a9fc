// Works out which pool a query means, and which of its sources may have the request.
#pragma once

#include "routing/planner.hpp"

namespace kvatlas {

/// What a query's model turned out to name. The views point into the query.
struct Naming {
  /// Null if no worker serves it.
  const FleetPool* pool = nullptr;
  std::string_view adapter;
  /// Set if the request itself selects the adapter, which an engine understands in only one of two forms.
  std::optional<bool> adapter_is_suffix;
  /// Set if the query uses another of the model's names, which not every worker need have.
  std::string_view alias;
};

Naming resolve_name(const FleetView& view, const Query& query);

/// Clears `eligible` where it must be. Returns why no source is left, or nothing if one is.
std::string rule_out(const Naming& naming, const Query& query, const Prompt& prompt, std::span<Candidate> candidates,
                     Time now);

}  // namespace kvatlas
