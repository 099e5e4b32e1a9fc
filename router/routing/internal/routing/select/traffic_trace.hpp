// Writes live traffic as a Mooncake-format trace that holds no text and no tokens. Give it to the selector.
#pragma once

#include "base/line_log.hpp"
#include "routing/select/keyed_hash.hpp"
#include "routing/select/prompt.hpp"

namespace kvatlas {

inline constexpr std::uint32_t tokens_per_trace_id = 512;

/// The hashes that a prompt's `hash_ids` are made from, before the trace's key is applied.
std::vector<std::uint64_t> trace_links(const Prompt& prompt, std::string_view model);

/// Thread-safe. No caller waits for the disk.
class TrafficTrace {
 public:
  /// Appends to `path`, or throws std::runtime_error. Traces written with one `key` can be merged; an empty key means
  /// a random one that is never stored.
  explicit TrafficTrace(const std::string& path, std::string_view key = {});
  /// Writes what is still queued.
  ~TrafficTrace();

  /// The prompt's `hash_ids` as text: one for each 512 tokens and one for the rest, each covering all before it.
  std::string prefix_ids(const Prompt& prompt, std::string_view model);
  void add(Time arrival, std::uint32_t input_tokens, std::uint32_t output_tokens, std::string_view prefix_ids);

  LineLog& file() { return file_; }

 private:
  KeyedHash keyed_;
  const Duration to_unix_time_ = unix_time() - Clock::now().time_since_epoch();
  LineLog file_;
};

}  // namespace kvatlas
