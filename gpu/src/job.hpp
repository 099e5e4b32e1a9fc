// One transfer in flight.
//
// Its blocks are split among tasks. Each task reports its failures and then finishes its blocks, and the one that
// finishes the last block completes the job.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "base/executor.hpp"
#include "base/time.hpp"
#include "gpu/driver.hpp"

namespace kvatlas::gpu {

/// What jobs share with their engine, which they may outlive.
struct EngineState {
  std::atomic<bool> closing = false;
  std::atomic<std::uint32_t> unfinished_jobs = 0;
};

/// The limit of each executor's queue. TransferOptions::max_transfers keeps the queues far shorter than this.
inline constexpr std::size_t max_waiting_tasks = std::size_t{1} << 24;

/// Every task must run, or its job would never complete. One that the executor refuses runs on the caller's thread.
inline void run_on(Executor& executor, std::function<void()> task) {
  if (!executor.post(std::move(task))) task();  // NOLINT(bugprone-use-after-move): a refused task is left as it was
}

/// Consecutive positions in Transfer::blocks.
struct Slice {
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

class Job {
 public:
  Job(Transfer transfer, std::shared_ptr<EngineState> engine);

  /// Valid for a task until it has finished its blocks.
  const Transfer& transfer() const { return transfer_; }
  std::span<const BlockMove> moves(Slice slice) const {
    return std::span(transfer_.blocks).subspan(slice.first, slice.count);
  }
  Slice all() const { return {0, block_count_}; }
  LayerRange layers() const { return layers_; }
  ContentRange range() const { return range_; }
  bool writes_to_disk() const { return transfer_.to && transfer_.to->memory() == Memory::disk; }

  void cancel() { cancelled_ = true; }
  /// Throws std::runtime_error if no more blocks should begin to move.
  void check_not_cancelled() const;
  /// Throws std::runtime_error once the deadline has passed. Call it after any wait, just before writing.
  void check_deadline() const;

  /// Says that blocks begin to move. The first call counts.
  void note_start();
  /// Says that the whole job is over once `event` passes, so that waiters need not wait for a thread to notice.
  void set_last_event(EventPtr event);
  void set_checksum(std::uint32_t position, std::uint64_t checksum) { result_.checksums[position] = checksum; }
  void fail(Slice slice, const std::string& error);
  void finish(std::uint32_t blocks);

 private:
  friend class Completion;
  using Callback = std::function<void(const TransferResult&)>;

  EventPtr last_event();
  void call(const Callback& callback) const;

  Transfer transfer_;
  const std::shared_ptr<EngineState> engine_;
  const std::uint32_t block_count_;
  const LayerRange layers_;
  const ContentRange range_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<std::uint32_t> unfinished_blocks_;

  std::mutex mutex_;
  std::condition_variable completed_;
  bool complete_ = false;
  TransferResult result_;  // constant once complete
  EventPtr last_event_;
  std::vector<Callback> callbacks_;
};

}  // namespace kvatlas::gpu
