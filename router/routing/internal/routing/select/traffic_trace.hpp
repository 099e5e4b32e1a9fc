// Writes live traffic as a Mooncake-format trace that holds no text and no tokens. Give it to the selector.
#pragma once

#include <memory>

#include "routing/select/prompt.hpp"

namespace kvatlas {

/// Thread-safe. A thread of its own writes the file, so no caller waits for the disk.
class TrafficTrace {
 public:
  /// Appends to `path`, or throws std::runtime_error. Traces written with one `key` can be merged; an empty key means
  /// a random one that is never stored.
  explicit TrafficTrace(const std::string& path, std::string_view key = {});
  /// Writes what is still queued.
  ~TrafficTrace();

  /// One hash for each 512 tokens and one for the rest, each covering all before it. They are not keyed yet.
  static std::vector<std::uint64_t> prefix_hashes(const Prompt& prompt, std::string_view model);

  void add(Time arrival, std::uint32_t input_tokens, std::uint32_t output_tokens, std::vector<std::uint64_t> hashes);

  /// Requests lost to a full queue or a failed write.
  std::uint64_t dropped() const;

 private:
  class Writer;
  std::unique_ptr<Writer> writer_;
};

}  // namespace kvatlas
