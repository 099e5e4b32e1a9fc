// Moves blocks between any two storages.
//
// Every method is thread-safe. Transfers are not ordered with each other: until one is complete, nothing else may
// write the blocks that it reads, or touch those that it writes.
#pragma once

#include <kvatlas/gpu/storage.hpp>

#include <chrono>
#include <functional>
#include <optional>

namespace kvatlas::gpu {

/// A cudaStream_t as a number, as PyTorch and DLPack give it. 0 and 1 are the legacy default stream.
enum class Stream : std::uintptr_t {};

/// A point in a CUDA stream. It passes when the work that was queued before it has ended. Copies are cheap.
class Fence {
 public:
  /// A fence that has already passed.
  Fence() = default;
  /// Without a GPU this too has already passed. Throws std::runtime_error if CUDA refuses the stream.
  explicit Fence(Stream stream, int device = 0);

  bool passed() const;

  class Event;
  /// For the transfer engine.
  const std::shared_ptr<Event>& event() const { return event_; }

 private:
  std::shared_ptr<Event> event_;
};

struct BlockMove {
  std::uint32_t from = 0;
  std::uint32_t to = 0;
};

struct LayerRange {
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

struct Transfer {
  std::shared_ptr<Storage> from;
  /// It may be null if `from` is on disk. The blocks are then read and checked, and go nowhere.
  std::shared_ptr<Storage> to;
  /// No block may be written twice, or both read and written.
  std::vector<BlockMove> blocks;
  /// Every layer if unset.
  std::optional<LayerRange> layers;
  /// No block is read or written until this has passed.
  Fence after;
  /// When reading from disk: the checksum of each whole block, or nothing. A block that differs fails.
  std::vector<std::uint64_t> checksums;
  /// No write to the destination begins after this time, and the blocks that are left fail. Set it if you may give up
  /// waiting and reuse the blocks: a disk or a stream that stalls and then wakes up cannot overwrite them.
  std::optional<std::chrono::steady_clock::time_point> deadline;
};

struct TransferResult {
  /// The positions in Transfer::blocks that did not arrive, ascending. Their destinations hold garbage.
  std::vector<std::uint32_t> failed;
  /// The first thing that went wrong; empty if nothing did.
  std::string error;
  /// When writing to disk: the checksum of each block. A whole block's is the wrapping sum over its layer ranges.
  std::vector<std::uint64_t> checksums;
  /// When the first block began to move, after any wait in a queue. Only Completion::then() is sure to report it.
  std::optional<std::chrono::steady_clock::time_point> started;

  bool ok() const { return failed.empty(); }
};

class Job;

/// A handle on a transfer, which goes on if the handle is dropped. Once it is ready, the blocks are safe to reuse.
class Completion {
 public:
  bool ready() const;
  TransferResult wait() const;
  std::optional<TransferResult> wait_for(std::chrono::milliseconds timeout) const;

  /// Calls `callback` once: now if the transfer is complete, or else on one of the engine's threads.
  /// It may submit transfers but not wait for one. What it throws is dropped.
  void then(std::function<void(const TransferResult&)> callback) const;

  /// Makes the work that `stream` is given from now on wait for the transfer. If the rest of the transfer needs a
  /// host thread, as a disk read does, this call blocks until the transfer is complete.
  void order_before(Stream stream) const;

  /// Fails the blocks that have not begun to move. The others still finish.
  void cancel() const;

 private:
  friend class TransferEngine;
  explicit Completion(std::shared_ptr<Job> job) : job_(std::move(job)) {}
  std::shared_ptr<Job> job_;
};

struct TransferOptions {
  /// Threads for disk reads and host copies, started as they are needed. Half as many more write to disk.
  std::uint32_t threads = 8;
  /// While this many transfers are unfinished, further ones fail at once.
  std::uint32_t max_transfers = 1U << 16;
};

class TransferEngine {
 public:
  /// Throws std::invalid_argument for bad options.
  explicit TransferEngine(const TransferOptions& options = {});
  /// Cancels every transfer, and returns once all are complete.
  ~TransferEngine();
  TransferEngine(const TransferEngine&) = delete;
  TransferEngine& operator=(const TransferEngine&) = delete;

  /// Starts a transfer. Throws std::invalid_argument if it cannot be right, such as a block that is not there or
  /// layers of other sizes. Every other failure is in the result.
  Completion submit(Transfer transfer);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::gpu
