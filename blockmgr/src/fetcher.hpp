// Carries out orders to fetch a prefix from a peer into the host tier, and tells requests what is worth waiting for.
//
// A fetch pins the prefix's nodes, and fills those that no tier holds, a job at a time and a few jobs at once. Room is
// taken as each job starts, so a source that fails has evicted little. Fetches of one prefix share their blocks, since
// each leaves out those that another has pending, and takes them over if that one fails.
#pragma once

#include <list>

#include "offloader.hpp"

namespace kvatlas::blockmgr {

inline constexpr std::size_t max_open_fetches = 1024;
/// Each job has a connection of its own. One TCP stream cannot fill a fast link.
inline constexpr std::size_t max_jobs_a_fetch = 8;
inline constexpr std::chrono::minutes max_fetch_timeout{10};

/// Every method needs TierPools::mutex.
class Fetcher {
 public:
  using Done = std::function<void(const FetchResult&)>;

  Fetcher(TierPools& tiers, Courier& courier, Offloader& offloader)
      : tiers_(tiers), courier_(courier), offloader_(offloader) {}

  void start(FetchOrder order, Done done);
  /// Starts no further jobs for the fetches that are under way.
  void cancel_all();

  /// Until when a request for this chain should wait for its blocks; nothing if it should not. A request that needs
  /// only a part of a fetch waits for only that part of its time.
  std::optional<Time> awaited_until(std::span<const SequenceHash> chain) const;
  /// The same for a request whose chain is not known, and which any fetch may be for.
  std::optional<Time> awaited_until() const;

 private:
  struct Fetch {
    FetchOrder order;
    Done done;
    Time started;
    std::vector<SequenceHash> hashes;
    /// The host tier's node for each block. The last is pinned.
    std::vector<NodeId> path;
    /// The first block that was lacking at the start, and the first that no job has been asked about.
    std::size_t first = 0;
    std::size_t next = 0;
    std::size_t source = 0;
    std::size_t jobs = 0;
    FetchResult result;
  };
  using Place = std::list<Fetch>::iterator;

  bool lacks(const Fetch& fetch, std::size_t block) const;
  /// Whether another fetch has a job for one of its blocks.
  bool relies_on_another(const Fetch& fetch) const;
  void advance(Place fetch);
  /// False if there was nothing to start.
  bool start_job(Place fetch);
  void job_ended(Place fetch, const Job& job);
  void conclude(const FetchResult& result, const Done& done);

  TierPools& tiers_;
  Courier& courier_;
  Offloader& offloader_;
  std::list<Fetch> fetches_;
  /// Set while the fetches that rely on others are being advanced, which a job that ends at once must not repeat.
  bool is_waking_ = false;
};

}  // namespace kvatlas::blockmgr
