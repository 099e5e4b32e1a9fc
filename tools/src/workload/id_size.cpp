#include "id_size.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/decode_error.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::uint32_t max_id_tokens = 4096;
/// Where several sizes fit, as they do if all prompts are short, the first is taken.
constexpr std::array<std::uint32_t, 13> usual_sizes = {512, 16, 64, 32, 128, 256, 1024, 2048, 4096, 8, 4, 2, 1};

using Fit = bool (*)(const TraceRequest& request, std::uint32_t size);

std::size_t ids_needed(const TraceRequest& request, std::uint32_t size) {
  return (request.input_length + size - 1) / size;
}

bool fits_exactly(const TraceRequest& request, std::uint32_t size) {
  return request.hash_ids.size() == ids_needed(request, size);
}

/// Some writers give a last, partial block no id.
bool fits_whole_blocks(const TraceRequest& request, std::uint32_t size) {
  return fits_exactly(request, size) || request.hash_ids.size() == request.input_length / size;
}

bool fits_within_one(const TraceRequest& request, std::uint32_t size) {
  const std::size_t needed = ids_needed(request, size);
  return request.hash_ids.size() + 1 >= needed && request.hash_ids.size() <= needed + 1;
}

}  // namespace

std::uint32_t find_id_tokens(std::span<const TraceLine> lines) {
  std::vector<const TraceRequest*> requests;
  for (const TraceLine& line : lines) {
    if (line.has_ids && line.request.id_tokens == 0) requests.push_back(&line.request);
  }
  const auto all = [&](Fit fits, std::uint32_t size) {
    return std::ranges::all_of(requests, [&](const TraceRequest* request) { return fits(*request, size); });
  };
  if (all(fits_whole_blocks, trace_block_tokens)) return trace_block_tokens;
  for (const Fit fits : {fits_exactly, fits_whole_blocks}) {
    const auto* found = std::ranges::find_if(usual_sizes, [&](std::uint32_t size) { return all(fits, size); });
    if (found != usual_sizes.end()) return *found;
  }
  if (all(fits_within_one, trace_block_tokens)) return trace_block_tokens;

  // An unusual size, such as 48, is believed only if no other would do, or no other multiple of 16.
  std::vector<std::uint32_t> sizes;
  for (std::uint32_t size = 1; size <= max_id_tokens; ++size) {
    if (all(fits_whole_blocks, size)) sizes.push_back(size);
  }
  if (sizes.size() > 1) std::erase_if(sizes, [](std::uint32_t size) { return size % 16 != 0; });
  if (sizes.size() == 1) return sizes.front();
  return std::ranges::max(usual_sizes, {}, [&](std::uint32_t size) {
    return std::ranges::count_if(requests,
                                 [&](const TraceRequest* request) { return fits_whole_blocks(*request, size); });
  });
}

void fit_ids(TraceLine& line) {
  TraceRequest& request = line.request;
  const std::size_t needed = ids_needed(request, request.id_tokens);
  if (line.has_ids && !fits_within_one(request, request.id_tokens)) {
    throw DecodeError(fmt::format("{} input tokens need {} hash ids of {} tokens each, but there are {}",
                                  request.input_length, needed, request.id_tokens, request.hash_ids.size()));
  }
  request.hash_ids.resize(needed, hash_bytes("a block without an id", line.number));
}

}  // namespace kvatlas
