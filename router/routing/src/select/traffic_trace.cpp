#include "routing/select/traffic_trace.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

template <typename T>
std::uint64_t hash_part(std::span<const T> items, std::size_t begin, std::size_t end, std::uint64_t seed) {
  begin = std::min(begin, items.size());
  const std::span<const T> part = items.subspan(begin, std::min(end, items.size()) - begin);
  return hash_bytes({reinterpret_cast<const char*>(part.data()), part.size_bytes()}, seed);
}

}  // namespace

std::vector<std::uint64_t> trace_links(const Prompt& prompt, std::string_view model) {
  std::vector<std::uint64_t> links = prompt.trace_links;
  std::uint64_t chain = links.empty() ? hash_bytes(model, static_cast<std::uint64_t>(prompt.seed)) : links.back();
  auto image = prompt.images.begin();
  for (std::size_t begin = links.size() * tokens_per_trace_id; begin < prompt.length; begin += tokens_per_trace_id) {
    const std::size_t end = begin + tokens_per_trace_id;
    // Without tokens, every block that reaches into the range stands for it.
    chain =
        prompt.tokens.empty()
            ? hash_part<LocalHash>(prompt.hashes, begin / prompt.block_size, (end - 1) / prompt.block_size + 1, chain)
            : hash_part(prompt.tokens, begin - prompt.first_token, end - prompt.first_token, chain);
    for (; image != prompt.images.end() && image->offset < end; ++image) {
      if (image->offset >= begin) chain = hash_part<std::uint64_t>({&image->hash, 1}, 0, 1, chain);
    }
    links.push_back(chain);
  }
  return links;
}

TrafficTrace::TrafficTrace(const std::string& path, std::string_view key) : keyed_(key), file_(path) {}

TrafficTrace::~TrafficTrace() = default;

std::string TrafficTrace::prefix_ids(const Prompt& prompt, std::string_view model) {
  std::vector<std::uint64_t> ids = trace_links(prompt, model);
  for (std::uint64_t& id : ids) id = keyed_(id);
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
