// Every source that a process knows, with a pool for each model and routing group.
//
// Feeds open sources and write to them; queries read pools. Every method here is thread-safe, does no I/O and reads
// no clock.
#pragma once

#include <kvatlas/events/source.hpp>
#include <kvatlas/indexer/index.hpp>

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>

#include "base/time.hpp"
#include "events/event_batch.hpp"
#include "events/learning/prompt_report.hpp"

namespace kvatlas {

/// Where a source's events come from.
enum class FeedKind : std::uint8_t { none, nats, zmq, dynamo, log };

/// How well the index knows a source's cache. Lookups report the source in every state.
enum class SyncState : std::uint8_t {
  exact,       // the index equals the cache, and its whole history was seen
  recovering,  // a snapshot or a replay is under way
  partial,     // history is missing or cannot be checked
  trimmed,     // the memory limit made the index forget blocks
};

std::string_view to_string(FeedKind kind);
std::string_view to_string(SyncState state);

/// What a feed reports about its source.
struct FeedStatus {
  SyncState state = SyncState::partial;
  /// Whether the feed has a live link to the source.
  bool connected = false;
  /// Its heartbeats have stopped or its connection is lost. The index is stale, and the engine may have gone.
  bool silent = false;
  /// It is silent because its publisher was shut down in good order.
  bool said_goodbye = false;
  /// Two live publishers use this source's key.
  bool duplicate = false;
  /// When any message last came, and when events last did.
  std::optional<Time> last_heard;
  std::optional<Time> last_event;
  std::string last_error;

  // Running totals.
  std::uint64_t batches = 0;
  std::uint64_t gaps = 0;
  std::uint64_t restarts = 0;
  std::uint64_t recoveries = 0;
  std::uint64_t failed_recoveries = 0;
  std::uint64_t digest_mismatches = 0;
  std::uint64_t undecodable = 0;
  /// Events that could not be used, by a reason from a fixed set of snake_case words.
  std::map<std::string, std::uint64_t, std::less<>> skipped;
};

/// The few facts that each routing decision needs. Reading them never waits for a write to the index.
struct SourceVitals {
  SyncState state = SyncState::partial;
  bool silent = false;
  std::uint32_t block_size = 0;
  std::array<std::uint64_t, tier_count> blocks{};
  std::array<std::uint64_t, tier_count> capacity_blocks{};
  /// Blocks removed so far. While it is 0 the cache has never been full.
  std::uint64_t removed_blocks = 0;
  /// How often all its blocks were forgotten or replaced, which `removed_blocks` does not count.
  std::uint64_t resets = 0;
  Rates rates;
  /// Its model is a hybrid, so a hit must end at a resume point.
  bool needs_resume_points = false;
  /// Its PeerInfo::family, if it has peers, and whether it takes orders to fetch.
  std::optional<std::uint64_t> peer_family;
  bool fetches = false;
};

/// Sends a numbered order to a source's block manager, without waiting.
using OrderOutlet = std::function<void(std::uint64_t id, FetchOrder order)>;

class Catalog;

class CatalogSource {
 public:
  /// Unique in its catalog, and never used again.
  SourceId id() const { return id_; }
  const SourceKey& key() const { return key_; }
  FeedKind feed() const { return feed_; }
  bool counts_copies() const { return count_copies_; }

  void apply(const EventBatch& events);
  /// Swaps in the state that `events` build from empty.
  void replace(const EventBatch& events);
  void clear();
  /// For changes that depend on what the source holds.
  void edit(const std::function<void(Resolver&)>& change);
  void dump(EventSink& sink) const { begin_dump()(sink); }
  /// Events may go on while the dump is played.
  std::function<void(EventSink&)> begin_dump() const;

  /// A feed that can learn a warm cache asks here for the prompts that are sent to the source.
  void set_prompt_listener(std::shared_ptr<const PromptListener> listener);
  /// Null unless there is something to learn: the feed has a listener and a link, and the index may lack some blocks.
  std::shared_ptr<const PromptListener> prompt_listener() const;

  /// A feed that can reach the source's block manager says here how.
  void set_order_outlet(std::shared_ptr<const OrderOutlet> outlet);
  /// It does nothing without an outlet.
  void send_order(std::uint64_t id, FetchOrder order) const;

  SourceInfo info() const;
  /// A change from one known block size to another empties the source. The catalog's version rises if anything but
  /// the load, the rates or the problem text changed.
  void set_info(const SourceInfo& info);

  /// `state` reads as trimmed while trimmed() holds and no recovery is under way.
  FeedStatus status() const;
  /// `change` runs under this source's lock, so it must not call this source.
  void update_status(const std::function<void(FeedStatus&)>& change);

  /// Whether the memory limit took blocks since the last replace() or clear.
  bool trimmed() const { return trimmed_; }

  SourceCounts counts() const;
  SourceVitals vitals() const;
  std::uint32_t block_size() const { return block_size_; }

  /// True once the catalog has dropped it. It then holds nothing and ignores events.
  bool closed() const { return closed_; }

 private:
  friend class Catalog;
  CatalogSource(Catalog& catalog, SourceId id, SourceKey key, FeedKind feed, bool count_copies,
                std::unique_ptr<Index::Source> blocks);
  void write(const std::function<void(Index::Source&)>& change);
  SyncState state() const;

  Catalog& catalog_;
  const SourceId id_;
  const SourceKey key_;
  const FeedKind feed_;
  const bool count_copies_;
  /// Which of its pool's indexes it is in. The catalog's lock guards it.
  std::size_t shard_ = 0;
  std::atomic<std::uint32_t> block_size_{0};
  std::atomic<bool> needs_resume_points_{false};
  std::atomic<bool> closed_{false};

  mutable std::mutex write_mutex_;  // taken before mutex_
  std::unique_ptr<Index::Source> blocks_;

  mutable std::mutex mutex_;
  SourceInfo info_;
  FeedStatus status_;
  SourceCounts counts_;
  std::shared_ptr<const PromptListener> prompt_listener_;
  std::shared_ptr<const OrderOutlet> order_outlet_;
  std::atomic<std::uint64_t> replacements_{0};
  std::atomic<bool> trimmed_{false};
};

/// A Match, with its source. Multiply the blocks by `block_size` for tokens.
struct Overlap {
  /// Valid while the pool that answered is held.
  const CatalogSource* source;
  std::uint32_t block_size;
  std::uint32_t device;
  std::uint32_t host;
  std::uint32_t disk;
};

/// An immutable list of the sources of one model and routing group. Lookups through it see the current index.
class Pool {
 public:
  /// In the order of their ids.
  const std::vector<std::shared_ptr<CatalogSource>>& sources() const { return sources_; }

  /// The sources that hold at least the first block, in the order of their ids. Their block sizes may differ.
  std::vector<Overlap> match(std::span<const Token> tokens, HashSeed seed) const;
  std::vector<Overlap> match(std::span<const LocalHash> hashes) const;

  /// The distinct block sizes of the sources, without 0.
  const std::vector<std::uint32_t>& block_sizes() const { return block_sizes_; }
  /// Whether one list of hashes can match every source. If not, only a match by tokens finds them all.
  bool hashes_alike() const { return block_sizes_.size() <= 1 && lookahead_block_size_ == 0; }
  std::uint32_t lookahead_block_size() const { return lookahead_block_size_; }
  /// Whether some source's hits must end at a resume point.
  bool needs_resume_points() const { return needs_resume_points_; }

 private:
  friend class Catalog;
  void collect(std::vector<Match>& matches, std::uint32_t block_size, std::vector<Overlap>& overlaps) const;
  void match_with_lookahead(std::span<const Token> tokens, HashSeed seed, std::vector<Overlap>& overlaps) const;

  void match_in_all(std::span<const LocalHash> hashes, std::vector<Match>& matches) const;
  std::size_t memory_bytes() const;

  /// The writers of one index take turns, so a large pool has several.
  static constexpr std::size_t max_sources_in_an_index = 256;
  std::vector<Index> indexes_;
  std::vector<std::shared_ptr<CatalogSource>> sources_;
  std::vector<std::uint32_t> block_sizes_;
  /// The block size of the sources whose hashes may cover the next token too; 0 if there are none.
  std::uint32_t lookahead_block_size_ = 0;
  bool needs_resume_points_ = false;
};

struct CatalogLimits {
  std::size_t max_sources = 65536;
  /// Pairs of model and routing group.
  std::size_t max_models = 1024;
  std::size_t max_orphan_blocks = SourceOptions{}.max_orphan_blocks;
  std::size_t max_index_bytes = std::size_t{8} << 30;
};

/// The catalog is full. The text names the limit.
class CatalogFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The catalog must outlive every use of its sources.
class Catalog {
 public:
  explicit Catalog(const CatalogLimits& limits = {}) : limits_(limits) {}

  /// Adds an empty source. One that had the same key is closed. Throws CatalogFull, or std::invalid_argument for a
  /// bad key.
  std::shared_ptr<CatalogSource> open(const SourceKey& key, FeedKind feed, bool count_copies = false);
  /// Drops the source and its blocks before it returns. A pool goes with its last source.
  void close(CatalogSource& source);

  /// Null if there is none.
  std::shared_ptr<CatalogSource> find(const SourceKey& key) const;
  std::shared_ptr<const Pool> pool(std::string_view model, std::string_view routing_group) const;

  /// In the order of their keys.
  std::vector<std::shared_ptr<CatalogSource>> sources() const;

  /// Rises whenever a source is opened or closed or its info changes, so that views of the catalog can be cached.
  std::uint64_t version() const { return version_; }

  const CatalogLimits& limits() const { return limits_; }
  std::size_t memory_bytes() const;
  /// Whether the indexes are far enough below the memory limit to take a trimmed source's blocks again.
  bool has_room() const;

 private:
  friend class CatalogSource;
  using PoolKey = std::pair<std::string, std::string>;

  std::vector<std::shared_ptr<const Pool>> pools() const;
  void describe_again(const SourceKey& key);
  void publish_pool(const PoolKey& key, Pool pool);
  void wrote(std::size_t blocks);
  void trim();

  const CatalogLimits limits_;
  std::atomic<std::uint64_t> version_{0};
  std::atomic<std::size_t> unchecked_blocks_{0};
  std::mutex trim_mutex_;

  mutable std::mutex mutex_;
  std::uint32_t next_id_ = 0;
  std::map<SourceKey, std::shared_ptr<CatalogSource>> sources_;
  std::map<PoolKey, std::shared_ptr<const Pool>> pools_;
};

}  // namespace kvatlas
