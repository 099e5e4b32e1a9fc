// One data-parallel rank of the mock engine: a real block manager under continuous batching in real time.
//
// Each step gives every decoding request a token, and computes the next prompt tokens in the order of arrival. A
// request starts once the cache has room for its prompt. Output that finds no room is generated but not cached, so
// nothing is ever preempted. It lives on one event loop.
#pragma once

#include <kvatlas/blockmgr/block_manager.hpp>

#include <list>

#include "block_bytes.hpp"
#include "reply.hpp"

namespace kvatlas::mock {

struct RankStats {
  std::size_t running = 0;
  std::size_t waiting = 0;
  std::uint64_t finished = 0;
  std::uint64_t aborted = 0;
  std::uint64_t prompt_tokens = 0;
  std::uint64_t cached_tokens = 0;
  std::uint64_t generated_tokens = 0;
  /// How far the steps have fallen behind their pace for good, because the machine was too busy.
  Duration lost{};
};

class Rank {
 public:
  /// The options must outlive it.
  Rank(http::EventLoop& loop, const Options& options, std::uint32_t dp_rank);
  ~Rank();

  /// With `flush_events`, the reply ends only once the broker has the request's events.
  http::Task<> serve(http::Exchange& exchange, Request request, Api kind, SlotOptions hashing, bool flush_events);
  /// Waits for the lower tiers and then for the broker. False if that took too long.
  bool flush();

  BlockManager& blocks() { return blocks_; }
  RankStats stats() const;

 private:
  struct Job;

  void wake();
  void begin_step();
  void end_step();
  /// Whether a peer is still sending blocks of its prompt.
  bool awaits_peer(Job& job);
  bool admit(Job& job);
  void announce_rates(const CacheHit& hit, Duration load_time);
  /// Ends the process if a byte of the hit is wrong.
  void verify_hit(const Job& job) const;
  /// True once the job is done.
  bool advance(Job& job);
  void commit(Job& job, std::size_t tokens);
  void report_load();

  const Options& options_;
  /// Null unless there are lower tiers.
  std::unique_ptr<BlockBytes> bytes_;
  BlockManager blocks_;
  std::list<Job*> waiting_;
  std::list<Job*> running_;
  RankStats stats_;
  std::uint64_t serial_;
  bool stepping_ = false;
  Time step_end_;
  http::Timer timer_;
  /// Wakes an idle rank whose requests all wait for peers.
  http::Timer poll_;
};

}  // namespace kvatlas::mock
