// Finds out which of an engine's stores belong to which of the prompts that routers sent to it. It is not thread-safe.
//
// A prompt is matched when the engine stores its last whole block, between the time that the prompt was sent and a
// moment after its request ended. The engine's name for that block stands for the whole prompt, so:
//
// 1. A prompt has one name. If a second one fits, some other client has sent a prompt with the same ending, and the
//    match is revoked.
// 2. A name has one prompt. If two different prompts fit, such as the same text under two cache salts, neither is
//    matched.
// 3. A request that failed, or whose whole prompt was a hit, stored nothing. A match that it had is revoked.
// 4. If events were lost after a prompt was sent, its own store may be among them, and it is not matched.
#pragma once

#include <deque>
#include <list>
#include <unordered_map>

#include "events/learning/prompt_report.hpp"

namespace kvatlas {

class PromptMatcher {
 public:
  /// How long after the end of a request its events may still arrive.
  static constexpr Duration event_lag = std::chrono::seconds(2);
  /// A request that is never reported as ended is forgotten after this long.
  static constexpr Duration longest_request = std::chrono::minutes(10);
  /// Beyond this, the oldest prompts are forgotten.
  static constexpr std::size_t max_bytes = std::size_t{32} << 20;
  static constexpr std::size_t max_recent_blocks = std::size_t{1} << 16;

  struct Request {
    PromptSent prompt;
    /// No store before this time can be its own.
    Time sent;
    Time expires;
    std::optional<PromptEnded> end;
    /// The engine's name for its last whole block.
    std::optional<BlockName> name;
    /// It will never be matched, because of rule 1, 2 or 4.
    bool ambiguous = false;

    /// The hash that the block at this position has in the engine's events: with the salt, or without it.
    std::optional<LocalHash> hash_at(std::size_t position, bool unsalted) const;
  };

  /// How much later than a prompt's stores its report may arrive.
  void set_report_lag(Duration lag) { report_lag_ = lag; }

  void sent(PromptSent prompt, Time now);
  /// Returns the requests with that id. They stay valid until the next sent() or expire().
  std::vector<const Request*> ended(const PromptEnded& end, Time now);
  /// The engine stored these blocks on the device.
  void stored(bool has_parent, std::span<const StoredBlock> blocks, Time now);
  void events_lost(Time now);
  void expire(Time now);

  bool empty() const { return requests_.empty(); }
  bool has_news() const { return !matched_.empty() || !revoked_.empty(); }
  /// The requests that have been matched since the last call, and still are. They stay valid as those of ended() do.
  std::vector<const Request*> take_matched();
  /// The names whose matches have been revoked since the last call.
  std::vector<BlockName> take_revoked();

 private:
  using Requests = std::list<Request>;
  struct RecentStore {
    Time time;
    bool has_parent;
    std::vector<StoredBlock> blocks;
  };

  void match_last_of(bool has_parent, std::span<const StoredBlock> chain, Time stored_at);
  void unmatch(Request& request);
  void stop_expecting_stores(Request& request);
  Requests::iterator forget(Requests::iterator request);

  Duration report_lag_{};
  /// In the order in which they were reported.
  Requests requests_;
  std::size_t bytes_ = 0;
  std::unordered_multimap<std::uint64_t, Request*> by_id_;
  /// The requests that may store their last block, by each hash that it may have.
  std::unordered_multimap<LocalHash, Request*> by_last_block_;
  /// The stores of the last `report_lag_`, for reports that are still on their way.
  std::deque<RecentStore> recent_;
  std::size_t recent_blocks_ = 0;
  std::optional<Time> events_lost_;
  Time next_expiry_;

  std::vector<Request*> matched_;
  std::vector<BlockName> revoked_;
};

}  // namespace kvatlas
