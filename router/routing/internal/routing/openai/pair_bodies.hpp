// The bodies that a prefill worker and a decode worker get for one request. docs/prefill-decode.md has the protocols.
//
// Each function leaves the members that it does not name as they are. Its input must be a JSON object that
// `json_padding` readable bytes follow, and it throws RequestError otherwise.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "routing/openai/routes.hpp"

namespace kvatlas {

// For Pairing::in_turn.

/// Asks for one token, in a whole reply, and for the KV to be kept.
std::string body_for_prefill(std::string_view body, Route route);
/// The JSON in the prefill worker's reply that says where the KV is. It is empty if the reply has none, or is not JSON.
std::string_view read_handoff(std::string_view reply);
std::string with_handoff(std::string_view body, std::string_view handoff);

// For Pairing::at_once.

struct Meeting {
  /// The prefill worker's bootstrap server.
  std::string_view host;
  std::uint16_t port = 0;
  /// Below 2^62, since a batch counts up from it.
  std::uint64_t room = 0;
  std::optional<std::uint32_t> prefill_rank;
};

std::string with_meeting(std::string_view body, const Meeting& meeting);

}  // namespace kvatlas
