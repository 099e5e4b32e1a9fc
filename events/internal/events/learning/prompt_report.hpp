// What a router tells the reader of an engine's events about the prompts that it sends to that engine. The reader needs
// it to learn a cache that was already warm; see cache_learner.hpp.
#pragma once

#include <kvatlas/events/hashing.hpp>

#include <functional>
#include <mutex>
#include <variant>

#include "base/time.hpp"

namespace kvatlas {

class Resolver;

/// A prompt is on its way to the engine. While the engine's block size is unknown, one prompt is reported once for each
/// likely size, under the same id.
struct PromptSent {
  /// A longer prompt is not reported, since its hashes would not fit in a NATS message. For the same reason, the
  /// unsalted tail takes only the room that they leave.
  static constexpr std::size_t max_blocks = 120'000;

  std::uint64_t id = 0;
  std::uint32_t block_size = 0;
  std::uint32_t tokens = 0;
  /// How many of its first blocks the index showed at this engine.
  std::uint32_t known_blocks = 0;
  HashSeed seed = HashSeed::plain;
  /// One for each whole block.
  std::vector<LocalHash> hashes;
  /// If the prompt has a cache salt, the hashes that its last blocks would have without it. vLLM names the salt only
  /// with a prompt's first block, so this is how a store under an unknown parent is hashed.
  std::vector<LocalHash> unsalted_tail;

  friend bool operator==(const PromptSent&, const PromptSent&) = default;
};

/// The request has ended.
struct PromptEnded {
  std::uint64_t id = 0;
  /// False if the engine may never have computed the prompt.
  bool served = false;
  /// The hit, if the engine reported it.
  std::optional<std::uint32_t> cached_tokens;

  friend bool operator==(const PromptEnded&, const PromptEnded&) = default;
};

using PromptReport = std::variant<PromptSent, PromptEnded>;

/// Takes reports on any thread, without waiting.
using PromptListener = std::function<void(PromptReport)>;

/// Runs its argument on the index or the mirror that an engine's events go to, while nothing else writes there.
using EditCache = std::function<void(const std::function<void(Resolver&)>&)>;

/// Carries reports to the thread that reads the events. It is thread-safe.
class PromptInbox {
 public:
  /// Further reports are dropped, which only puts learning off until a later request.
  static constexpr std::size_t max_bytes = std::size_t{32} << 20;

  struct Entry {
    Time arrived;
    PromptReport report;
  };

  /// `lag` is how much later than a prompt's stores its report may arrive.
  explicit PromptInbox(Duration lag = {}) : lag_(lag) {}
  Duration lag() const { return lag_; }

  void push(PromptReport report, Time now);
  std::vector<Entry> take();

 private:
  const Duration lag_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  std::size_t bytes_ = 0;
};

std::size_t memory_of(const PromptSent& prompt);

}  // namespace kvatlas
