#include "routing/select/traffic_trace.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t tokens_per_id = 512;

template <typename T>
std::uint64_t hash_part(std::span<const T> items, std::size_t begin, std::size_t end, std::uint64_t seed) {
  begin = std::min(begin, items.size());
  const std::span<const T> part = items.subspan(begin, std::min(end, items.size()) - begin);
  return hash_bytes({reinterpret_cast<const char*>(part.data()), part.size_bytes()}, seed);
}

}  // namespace

TrafficTrace::TrafficTrace(const std::string& path, std::string_view key) : keyed_(key), file_(path) {}

TrafficTrace::~TrafficTrace() = default;

std::string TrafficTrace::prefix_ids(const Prompt& prompt, std::string_view model) {
  std::vector<std::uint64_t> ids;
  std::uint64_t chain = hash_bytes(model, static_cast<std::uint64_t>(prompt.seed));
  for (std::size_t begin = 0; begin < prompt.length; begin += tokens_per_id) {
    const std::size_t end = begin + tokens_per_id;
    // Without tokens, every block that reaches into the range stands for it.
    chain = prompt.tokens.empty() ? hash_part<LocalHash>(prompt.hashes, begin / prompt.block_size,
                                                         (end - 1) / prompt.block_size + 1, chain)
                                  : hash_part(prompt.tokens, begin, end, chain);
    ids.push_back(keyed_(chain));
  }
  return fmt::format("{}", fmt::join(ids, ", "));
}

void TrafficTrace::add(Time arrival, std::uint32_t input_tokens, std::uint32_t output_tokens,
                       std::string_view prefix_ids) {
  const std::chrono::duration<double, std::milli> timestamp = arrival.time_since_epoch() + to_unix_time_;
  file_.write(fmt::format(R"({{"timestamp": {:.0f}, "input_length": {}, "output_length": {}, "hash_ids": [{}]}})"
                          "\n",
                          timestamp.count(), input_tokens, output_tokens, prefix_ids));
}

}  // namespace kvatlas
