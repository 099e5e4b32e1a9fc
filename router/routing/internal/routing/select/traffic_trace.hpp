// Writes live traffic as a Mooncake-format trace that holds no text and no tokens. Give it to the selector.
//
// Mooncake's four fields keep their meaning for other readers. What else the simulator needs is in a "kvatlas" object.
#pragma once

#include "base/line_log.hpp"
#include "routing/select/block_ids.hpp"
#include "routing/select/keyed_hash.hpp"
#include "routing/select/prompt.hpp"

namespace kvatlas {

struct Usage;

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

  /// The part of the line that describes the prompt. Each of its ids covers all the tokens before it too.
  std::string prefix_ids(const Prompt& prompt, std::string_view model);
  /// A request that was given up has no `end`. Its hit is as the engine reported it, or else as predicted.
  void add(Time arrival, std::optional<Time> end, std::uint32_t input_tokens, std::uint64_t cached_tokens,
           const Usage& usage, std::string_view prefix_ids);

  LineLog& file() { return file_; }

 private:
  KeyedHash keyed_;
  const Duration to_unix_time_ = unix_time() - Clock::now().time_since_epoch();
  LineLog file_;
};

}  // namespace kvatlas
