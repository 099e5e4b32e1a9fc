// An order that this router has sent to a worker, to fetch a prefix from a peer, and what has become of it.
#pragma once

#include <kvatlas/events/source.hpp>

#include <functional>
#include <mutex>
#include <optional>

namespace kvatlas {

/// It is thread-safe.
class Fetch {
 public:
  struct Progress {
    /// The worker has the order, so a request that reaches it now waits for the blocks.
    bool is_taken = false;
    /// It has ended, or the router has stopped waiting to hear of it.
    bool is_over = false;
    std::optional<FetchResult> result;

    /// A FetchOutcome's name, or else "unanswered" or "under_way".
    std::string_view outcome() const {
      return result ? to_string(result->outcome) : is_over || !is_taken ? "unanswered" : "under_way";
    }
  };

  Fetch(SourceKey first_source, std::uint32_t wanted_tokens, std::uint32_t tokens_a_block)
      : source(std::move(first_source)), tokens(wanted_tokens), block_size(tokens_a_block) {}

  const SourceKey source;
  /// Those that the worker was thought to lack.
  const std::uint32_t tokens;
  const std::uint32_t block_size;

  Progress progress() const {
    const std::lock_guard guard(mutex_);
    return progress_;
  }

  /// Calls `action` when the order is taken, on any thread, or at once if it has been. The action must not block. A
  /// later call replaces it.
  void when_taken(std::function<void()> action) {
    const std::lock_guard guard(mutex_);
    when_taken_ = std::move(action);
    if (progress_.is_taken && when_taken_) when_taken_();
  }

  void update(const Progress& progress) {
    const std::lock_guard guard(mutex_);
    progress_ = progress;
    if (progress_.is_taken && when_taken_) when_taken_();
  }

 private:
  mutable std::mutex mutex_;
  Progress progress_;
  std::function<void()> when_taken_;
};

}  // namespace kvatlas
