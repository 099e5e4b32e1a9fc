// Works out how many tokens a trace's hash ids cover. Most dialects do not say, but the lengths give it away.
#pragma once

#include <span>

#include "trace_line.hpp"

namespace kvatlas {

/// The size that suits the lines which state none. If no size suits them all, it is the one that suits the most.
std::uint32_t find_id_tokens(std::span<const TraceLine> lines);

/// Gives the line's request just the ids that its input needs. Throws DecodeError if that takes more than adding or
/// dropping the last.
void fit_ids(TraceLine& line);

}  // namespace kvatlas
