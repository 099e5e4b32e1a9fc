#include "routing/select/traffic_trace.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "events/block_hashing.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas {
namespace {

/// Smaller blocks, such as SGLang's of one token, are described in groups of at least this many tokens.
constexpr std::uint32_t min_block_tokens = 16;

double in_ms(Duration time) { return std::chrono::duration<double, std::milli>(time).count(); }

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

  const std::uint32_t engine_size = prompt.block_size > 0 ? prompt.block_size : min_block_tokens;
  const std::uint32_t block_size = (min_block_tokens + engine_size - 1) / engine_size * engine_size;
  // These ids are only compared among prompts with the same start, so 32 bits are plenty.
  std::vector<std::uint32_t> block_ids;
  std::uint64_t chain = hash_bytes(model);
  std::size_t begin = 0;
  for_each_block_id(prompt.hashes.size() * engine_size, block_size, [&](std::size_t end) {
    chain = hash_part<LocalHash>(prompt.hashes, begin / engine_size, end / engine_size, chain);
    block_ids.push_back(static_cast<std::uint32_t>(keyed_(chain)));
    begin = end;
  });
  // The "kvatlas" object stays open for add().
  return fmt::format(R"("hash_ids": [{}], "kvatlas": {{"version": {}, "block_size": {}, "block_ids": [{}])",
                     fmt::join(ids, ", "), trace_details_version, block_size, fmt::join(block_ids, ","));
}

void TrafficTrace::add(Time arrival, std::optional<Time> end, std::uint32_t input_tokens, std::uint64_t cached_tokens,
                       const Usage& usage, std::string_view prefix_ids) {
  std::string line =
      fmt::format(R"({{"timestamp": {:.0f}, "input_length": {}, "output_length": {}, {}, "cached_tokens": {})",
                  in_ms(arrival.time_since_epoch() + to_unix_time_), input_tokens, usage.output_tokens.value_or(1),
                  prefix_ids, cached_tokens);
  if (end) line += fmt::format(R"(, "duration_ms": {:.0f})", in_ms(std::max(*end, arrival) - arrival));
  // A usage that counts only the prompt, as that of an embedding does, means that there was no output.
  if (!usage.output_tokens && !usage.prompt_tokens) line += R"(, "output_unknown": true)";
  file_.write(line += "}}\n");
}

}  // namespace kvatlas
