// The cost of routing one request: hashing, the index lookup, the decision, and the reservation's whole life.
#pragma once

#include "base/json.hpp"

namespace kvatlas::bench {

/// Every worker holds the system prompt, which is the worst case for the lookup and for the history.
Json measure_decisions(std::size_t workers, std::uint32_t prompt_tokens);

}  // namespace kvatlas::bench
