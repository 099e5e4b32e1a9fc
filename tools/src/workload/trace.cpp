#include "tools/workload/trace.hpp"

#include <algorithm>

#include "events/block_hashing.hpp"
#include "routing/select/block_ids.hpp"

namespace kvatlas {
namespace {

constexpr std::uint64_t vocabulary = 32000;

/// SplitMix64.
std::uint64_t next_random(std::uint64_t& state) {
  std::uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

void put_in_order(Trace& trace) {
  if (trace.empty()) return;
  std::ranges::stable_sort(trace, {}, &TraceRequest::timestamp_ms);
  const double start_ms = trace.front().timestamp_ms;
  for (TraceRequest& request : trace) request.timestamp_ms -= start_ms;
}

void fill_tokens(const TraceRequest& request, std::vector<Token>& tokens) {
  // Tokens are made four at a time, so the last id may write up to three too many.
  tokens.resize(request.hash_ids.size() * request.id_tokens + 3);
  Token* start = tokens.data();
  for (std::uint64_t id : request.hash_ids) {
    std::uint64_t state = next_random(id);
    for (Token* next = start; next < start + request.id_tokens;) {
      const std::uint64_t bits = next_random(state);
      for (int shift = 0; shift < 64; shift += 16) {
        *next++ = static_cast<Token>(((bits >> shift) & 0xffff) * vocabulary >> 16);
      }
    }
    start += request.id_tokens;
  }
  tokens.resize(request.input_length);
}

std::vector<LocalHash> block_hashes(const TraceRequest& request, std::uint32_t block_size) {
  std::vector<LocalHash> hashes((request.input_length + request.repeated_output) / block_size);
  std::span fine_ids(request.block_ids);
  std::size_t fine_end = request.block_size;
  for (std::size_t block = 0; block < hashes.size(); ++block) {
    const std::size_t end = (block + 1) * block_size;
    for (; !fine_ids.empty() && fine_end < end; fine_ids = fine_ids.subspan(1)) {
      fine_end += block_id_tokens(fine_end, request.block_size);
    }
    const std::size_t first = block * block_size / request.id_tokens;
    const std::size_t last = (end - 1) / request.id_tokens;
    const std::span ids =
        fine_ids.empty() ? std::span(request.hash_ids).subspan(first, last - first + 1) : fine_ids.first(1);
    // XXH3 adds its seed to short input, so the position is spread over all the bits first.
    const std::uint64_t position = block * 0x9e3779b97f4a7c15;
    hashes[block] = LocalHash{hash_bytes({reinterpret_cast<const char*>(ids.data()), ids.size_bytes()}, position)};
  }
  return hashes;
}

}  // namespace kvatlas
