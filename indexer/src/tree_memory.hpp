// The memory of a tree that lookups read while one writer changes it.
//
// The writer never changes what a lookup may be reading, except by one atomic store. It builds the new piece, publishes
// that, and retires the old one. Retired pieces are freed in batches, after the writer has taken the lock for a moment,
// which shows that every lookup that could have seen them has ended.
#pragma once

#include <mutex>

#include "arena.hpp"
#include "read_mostly_lock.hpp"

namespace kvatlas {

class TreeMemory {
 public:
  /// Lookups must be unable to reach the piece any more, and the writer must have finished with it.
  void retire(void* piece, std::size_t bytes) {
    retired_.push_back({piece, bytes});
    retired_bytes_ += bytes;
    if (retired_bytes_ > max_retired_bytes) free_retired();
  }

  /// Between these two calls nothing is freed, so another thread may read the runs that exist now without the lock.
  void pin() { ++pins_; }
  void unpin() {
    --pins_;
    free_retired();
    retired_.shrink_to_fit();
  }

  std::size_t live_bytes() const { return arena.taken_bytes() - retired_bytes_; }

  /// Lookups share it from start to end.
  mutable ReadMostlyLock lock;
  Arena arena;

 private:
  struct Piece {
    void* start;
    std::size_t bytes;
  };

  static constexpr std::size_t max_retired_bytes = 32 << 10;

  void free_retired() {
    if (pins_ > 0) return;
    {
      const std::lock_guard wait_for_lookups(lock);
    }
    for (const Piece& piece : retired_) arena.give_back(piece.start, piece.bytes);
    retired_.clear();
    retired_bytes_ = 0;
  }

  std::vector<Piece> retired_;
  std::size_t retired_bytes_ = 0;
  unsigned pins_ = 0;
};

}  // namespace kvatlas
