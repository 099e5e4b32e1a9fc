// Follows the numbered batches of one engine rank: it puts them in order, fills gaps from the engine's replay buffer,
// notices restarts, and clears the cache where history is lost. It does no I/O, reads no clock and is not thread-safe.
//
// Methods append events to `out`. After any number of calls, first give the sink the result of describe(), and then
// play `out` into it. To learn a cache that was warm before the stream began, then call learn(). No input makes a
// method throw, except a bad checkpoint.
#pragma once

#include <functional>

#include "base/time.hpp"
#include "events/engine/normaliser.hpp"
#include "events/learning/prompt_report.hpp"

namespace kvatlas {

enum class StreamState : std::uint8_t { exact, recovering, partial };

struct StreamTotals {
  std::uint64_t batches = 0;
  std::uint64_t gaps = 0;
  std::uint64_t restarts = 0;
  std::uint64_t recoveries = 0;
  std::uint64_t failed_recoveries = 0;
  std::uint64_t undecodable = 0;
  /// The latest undecodable batch, restart or loss of history.
  std::string last_error;
};

/// Where a checkpoint came from. A file may be of any age, so its blocks are withheld until the engine's batches
/// confirm that the engine has not restarted since.
enum class CheckpointOrigin : std::uint8_t { file, sibling };

class EngineStream {
 public:
  /// The sequence number of the marker that ends a replay.
  static constexpr std::uint64_t end_of_replay = ~std::uint64_t{0};
  /// Live batches that wait for a gap to be filled may use this much memory. Beyond it, the missing batches count as
  /// lost.
  static constexpr std::size_t max_held_bytes = std::size_t{64} << 20;

  /// Without `can_replay`, a gap clears the cache at once and tick() asks for nothing.
  explicit EngineStream(const EngineOptions& options, bool can_replay = false);
  ~EngineStream();

  /// A batch from the event socket.
  void live(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out);
  /// A batch, or the end marker, in answer to the latest request.
  void replayed(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out);
  /// Call it after input, and about every 100 ms. If it returns a sequence number, ask the replay socket for the
  /// batches from that one on, and discard the rest of any earlier answer.
  std::optional<std::uint64_t> tick(Time now, EventBatch& out);

  /// Takes the reports out of `prompts`, and infers blocks from them and from `applied`, the events that the sink has
  /// just been given. `edit` must run its argument on that sink. See CacheLearner.
  void learn(PromptInbox& prompts, const EventBatch& applied, Time now, const EditCache& edit);

  /// The connection broke, so the engine may have restarted.
  void link_lost();
  /// Counts a message that was not a topic, a sequence number and a payload, or that had nobody to take it.
  void undecodable(std::string why);
  void skip(Skip reason);

  /// Notes the stream's state, and returns a function that encodes it together with the blocks that `dump` plays. Call
  /// that once, on any thread. The blocks must be those of every event so far, and no later one. The bytes are empty
  /// if there is nothing to resume from.
  std::function<std::string()> begin_checkpoint(std::function<void(EventSink&)> dump) const;
  /// Holds live batches back until restore(), or until `deadline`.
  void await_checkpoint(Time deadline);
  /// Starts from a checkpoint, unless the stream already knows as much; says whether it did. Empty bytes just end
  /// the wait. Throws DecodeError, and changes nothing, if the bytes are damaged or were written under other options.
  bool restore(std::string_view checkpoint, CheckpointOrigin origin, Time now, EventBatch& out);

  /// Sets the block size, the group sizes and `history_complete`.
  void describe(SourceInfo& info) const;
  StreamState state() const;
  /// The rank that the first batch named. The events in batches of other ranks are skipped, but their numbers still
  /// count.
  std::optional<std::uint32_t> rank() const;
  const StreamTotals& totals() const;
  SkipCounts skipped() const;
  /// A problem that an operator must fix, with the remedy. It is empty if all is well.
  std::string problem() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
