// Decides which block of memory holds which tokens, in up to three tiers, and announces every change.
//
// Every method is thread-safe. Without a TierStorage the manager tracks blocks but moves no bytes. It then starts no
// thread, reads no clock and completes each copy between tiers at once, which suits simulations.
//
// A released block stays cached. Eviction takes leaves only (blocks that no cached block follows), lowest priority
// first, then least recently used.
#pragma once

#include <kvatlas/blockmgr/offload_slot.hpp>
#include <kvatlas/blockmgr/slot.hpp>
#include <kvatlas/transport/publisher.hpp>

#include <array>
#include <chrono>
#include <optional>
#include <string>
#include <vector>

namespace kvatlas {

class TierStorage;

struct BlockManagerOptions {
  /// Tokens in a block.
  std::uint32_t block_size = 16;
  /// 0 if the engine keeps a device cache of its own, and uses only the lower tiers, through OffloadSlot.
  std::uint32_t device_blocks = 0;

  /// Holds and moves the lower tiers' bytes, and knows their sizes: see worker.hpp and leader.hpp.
  std::shared_ptr<TierStorage> storage;
  /// Sizes of lower tiers that hold no bytes, for simulations. They must be 0 if there is a `storage`.
  std::uint32_t simulated_host_blocks = 0;
  std::uint32_t simulated_disk_blocks = 0;
  /// If true, a block is written to disk on its second use, which saves wear. If false, it is written on its first.
  bool disk_filter = true;

  /// Receives the events, in place of a publisher. It is called under the manager's lock, so it must neither
  /// throw nor call the manager. It must outlive the manager.
  EventSink* events = nullptr;
  /// By default PublisherOptions::from_environment(). Publishing is off while its URL is empty. The manager fills in
  /// the block size and the capacities, and if they are empty, the worker's name and the model "default".
  std::optional<PublisherOptions> publisher;
};

struct SlotOptions {
  HashSeed seed = HashSeed::plain;
  Priority priority = 0;
  /// With peers, set it to seal_scope() of the texts that the seed was made from. Otherwise two salts that were chosen
  /// to have one seed would share their blocks.
  Seal scope;
};

/// The first four count blocks as they are now; the others count blocks since the start.
struct TierStats {
  std::uint64_t capacity = 0;
  std::uint64_t free = 0;
  /// Registered, whether in use or not.
  std::uint64_t cached = 0;
  /// Free or evictable: the most that can be allocated.
  std::uint64_t available = 0;

  std::uint64_t stored = 0;
  std::uint64_t evicted = 0;
  /// Matched in this tier.
  std::uint64_t hits = 0;
  /// Copied into this tier from a higher one.
  std::uint64_t offloaded = 0;
  /// Not copied into this tier because the queue or the tier was full, or the block had gone.
  std::uint64_t offloads_dropped = 0;
  /// Copied from this tier to the device.
  std::uint64_t onboarded = 0;
  /// Copies into or out of this lower tier that failed.
  std::uint64_t failed = 0;
};

/// How quickly a lower tier is read. `timed_blocks / seconds` is its rate since the start.
struct ReadStats {
  /// Only batches of 8 blocks or more are timed, since a smaller one shows latency and not a rate.
  std::uint64_t timed_blocks = 0;
  double seconds = 0;
  /// Blocks that are being read now.
  std::uint64_t pending_blocks = 0;
};

/// Running totals of the exchange with peers.
struct PeerStats {
  /// The fetches that have ended, by FetchOutcome.
  std::array<std::uint64_t, fetch_outcome_names.size()> fetches{};
  std::uint64_t fetched_blocks = 0;
  std::uint64_t lent_blocks = 0;
  /// How often a request was refused a block that had its hash and another seal.
  std::uint64_t collisions = 0;
};

class BlockManager {
 public:
  /// Throws std::invalid_argument for bad options.
  explicit BlockManager(const BlockManagerOptions& options);
  /// Gives queued offloads ten seconds to start, and waits for those that have.
  ~BlockManager();
  BlockManager(const BlockManager&) = delete;
  BlockManager& operator=(const BlockManager&) = delete;

  /// Starts a request. The slot holds no block yet.
  Slot open(std::span<const Token> prompt, const SlotOptions& options = {});
  /// The same for a caller that hashes for itself. `blocks` may go on past the prompt, for output that is known
  /// beforehand. Tokens beyond `blocks` can be given room, but are never cached.
  Slot open(std::span<const LocalHash> blocks, std::size_t prompt_tokens, Priority priority = 0);

  /// Starts a request of an engine that keeps its own device cache. Throws std::logic_error unless device_blocks is 0.
  OffloadSlot open_offload(Priority priority = 0);
  /// An engine with its own device cache calls this before it overwrites blocks. It waits for offloads that read them.
  /// After a second it gives up those to the host tier, and waits only for the few disk writes that have begun.
  void reclaim(std::span<const BlockId> device_blocks);

  /// How much of a chain is cached. Changes nothing.
  CacheHit lookup(std::span<const LocalHash> chain) const;

  /// Allocates `count` blocks in the device or host tier. Returns nothing if that many were not available in time.
  std::optional<std::vector<MutableBlock>> allocate(Tier tier, std::size_t count,
                                                    std::chrono::milliseconds timeout = {});
  /// Registers a full block under `parent`, or as the start of a chain if that is null. If its tier already has such
  /// a block, that one is returned and this one is freed.
  Block register_block(MutableBlock block, const Block* parent, LocalHash local, Priority priority = 0);
  /// The longest prefix of a chain that one tier holds.
  std::vector<Block> match(std::span<const LocalHash> chain, Tier tier = Tier::device);

  /// What peers and routers need to know about this manager. Its address is empty unless TierOptions::peers is set.
  /// If the events go to a Publisher, that announces it, and routers then order fetches by themselves.
  PeerInfo peer_info() const;

  /// Starts copying a prefix from a peer to the host tier. `done` is called once, under the manager's lock and perhaps
  /// within this call, so it must neither throw nor call the manager.
  void fetch(FetchOrder order, std::function<void(const FetchResult&)> done = {});

  /// Empties every tier and announces Cleared, as is needed when the weights change. Blocks in use stay with their
  /// holders, but neither they nor blocks that follow them are ever matched.
  /// Throws std::runtime_error if the disk could not be cleared. The reset still holds, but a restart may undo it.
  void reset();

  /// Waits until no transfer is queued or under way. False if one still is after the time.
  bool drain(std::chrono::milliseconds timeout);

  std::uint32_t block_size() const;
  TierStats stats(Tier tier) const;
  ReadStats read_stats(Tier tier) const;
  PeerStats peer_stats() const;
  /// Starts reading and checking up to this many of the disk's blocks, so that read_stats() has a rate to show.
  void measure_disk(std::size_t blocks);
  /// The statistics of every tier in Prometheus's text format.
  std::string metrics() const;
  /// For a manager whose `events` pass through a sink of your own on their way to `publisher`: has that announce the
  /// peer address, and takes its orders. It must outlive the manager. Call it at most once.
  void take_orders_from(Publisher& publisher);

  /// The publisher that the manager made, or null.
  Publisher* publisher() const;

 private:
  std::unique_ptr<Publisher> publisher_;
  Publisher* orders_from_ = nullptr;
  std::shared_ptr<blockmgr::Cache> cache_;
};

}  // namespace kvatlas
