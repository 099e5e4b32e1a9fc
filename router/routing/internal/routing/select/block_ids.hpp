// The layout of `block_ids` in a recorded trace, on which its writer and its reader must agree.
//
// Mooncake's ids of 512 tokens cannot show that two chats of 300 tokens share anything. An id for every block would,
// but would make traces twenty times as large. So the first 64 ids cover one block each, and after that every 32 ids
// cover twice as much as those before. A shared prefix is then known to within a 32nd of its length. The ids stop
// where they would be no finer than Mooncake's.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace kvatlas {

inline constexpr std::uint32_t tokens_per_trace_id = 512;
/// The version of a trace line's "kvatlas" object.
inline constexpr std::uint32_t trace_details_version = 1;

/// The tokens that a block id adds to the `start` tokens that the ids before it cover.
constexpr std::size_t block_id_tokens(std::size_t start, std::uint32_t block_size) {
  return block_size * std::max<std::size_t>(1, std::bit_floor(start / block_size) / 32);
}

/// Calls `visit(end)` for each block id of a prompt, with the length of the prefix that it stands for.
void for_each_block_id(std::size_t prompt_tokens, std::uint32_t block_size, const auto& visit) {
  for (std::size_t end = 0;;) {
    const std::size_t tokens = block_id_tokens(end, block_size);
    end += tokens;
    if (tokens >= tokens_per_trace_id || end > prompt_tokens) return;
    visit(end);
  }
}

}  // namespace kvatlas
