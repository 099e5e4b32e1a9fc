// Follows the numbered batches of one engine rank: it puts them in order, fills gaps from the engine's replay buffer,
// notices restarts, and clears the cache where history is lost. It does no I/O, reads no clock and is not thread-safe.
//
// Calls append to `out`. After any number of them, pass describe()'s result to the sink, then play `out` into it.
// No input makes a method throw, except a bad checkpoint.
#pragma once

#include <functional>

#include "base/time.hpp"
#include "events/engine/normaliser.hpp"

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

/// Who wrote a checkpoint. A file may be of any age, so its blocks are held back until the engine bears them out.
enum class CheckpointOrigin : std::uint8_t { file, sibling };

class EngineStream {
 public:
  /// The sequence number of the marker that ends a replay.
  static constexpr std::uint64_t end_of_replay = ~std::uint64_t{0};
  /// Batches that wait for a replay may take this much. Beyond it, the gap counts as lost.
  static constexpr std::size_t max_held_bytes = std::size_t{64} << 20;

  /// Without `can_replay`, a gap clears the cache at once and tick() asks for nothing.
  explicit EngineStream(const EngineOptions& options, bool can_replay = false);
  ~EngineStream();

  /// A batch from the event socket.
  void live(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out);
  /// A batch, or the end marker, in answer to the latest request.
  void replayed(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out);
  /// Call it after input, and every 100 ms or so. If it returns a number, ask the replay socket for the batches from
  /// that one on, and pass on no more of any earlier answer.
  std::optional<std::uint64_t> tick(Time now, EventBatch& out);

  /// The connection broke, so the engine may have restarted.
  void link_lost();
  /// Counts a message that was not a topic, a sequence number and a payload, or that had nobody to take it.
  void undecodable(std::string why);
  void skip(Skip reason);

  /// The whole state as bytes: the stream's own, and the blocks that `dump` plays from the sink, which must have had
  /// every event. Empty if there is nothing to start from.
  std::string checkpoint(const std::function<void(EventSink&)>& dump) const;
  /// Holds live batches back until restore(), or until `deadline`.
  void await_checkpoint(Time deadline);
  /// Starts from a checkpoint, unless the stream already knows as much; says whether it did. Empty bytes just end
  /// the wait. Throws DecodeError, and changes nothing, if the bytes are damaged or were written under other options.
  bool restore(std::string_view checkpoint, CheckpointOrigin origin, Time now, EventBatch& out);

  /// Sets the block size, the group sizes and `history_complete`.
  void describe(SourceInfo& info) const;
  StreamState state() const;
  /// The rank that the first batch named. Batches of other ranks only use up their sequence numbers.
  std::optional<std::uint32_t> rank() const;
  const StreamTotals& totals() const;
  SkipCounts skipped() const;
  /// What an operator must mend, with the remedy; empty if all is well.
  std::string problem() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
