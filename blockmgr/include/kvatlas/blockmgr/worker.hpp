// The host and disk tiers of one rank, and the copies between them and its device memory.
//
// With one rank, give the worker to the manager as its storage:
//
//   auto worker = std::make_shared<TierWorker>(TierWorkerOptions{.device = kv_cache, .tiers = tiers});
//   BlockManager manager({.device_blocks = worker->capacity(Tier::device), .storage = worker});
//
// With tensor parallelism, each rank's process makes a worker that names the leader's address: see leader.hpp.
#pragma once

#include <kvatlas/blockmgr/tier_storage.hpp>
#include <kvatlas/gpu/transfer.hpp>

namespace kvatlas {

/// The size of a tier. If both fields are 0, the tier is absent.
struct TierSize {
  /// If this is set, `gigabytes` is ignored.
  std::uint32_t blocks = 0;
  /// 10^9 bytes, shared equally by the ranks.
  double gigabytes = 0;
};

/// How a worker exchanges blocks with other machines. See docs/peers.md.
struct PeerOptions {
  /// HOST:PORT, at which peers can reach this worker. Each rank adds its number to the port, unless that is 0, which
  /// takes any free one. If it is empty, the worker has no peers.
  std::string listen;
  /// The secret that all peers share, of 32 characters or more.
  std::string key;
  /// Whether to encrypt the blocks. A connection is encrypted if either end asks for that.
  bool tls = false;
  /// The path of NIXL's libnixl_capi.so, to move blocks with NIXL between peers that both have it.
  std::string nixl_library;
};

struct TierOptions {
  TierSize host;
  TierSize disk;
  /// Needed for a disk tier. The ranks of one group may share a folder; two groups may not.
  std::string disk_dir;
  bool direct_io = true;

  /// What the bytes mean. If one of these, the layout or the number of ranks changes, the disk starts empty, and peers
  /// must agree in all of them. A disk tier and peers need `model`.
  std::string model;
  /// The revision of the model's weights.
  std::string revision;
  /// Whatever else decides the bytes, such as their data type and the order of their axes.
  std::string format;

  PeerOptions peers;

  /// Reads KVATLAS_ followed by HOST_CACHE_GB, HOST_CACHE_BLOCKS, DISK_CACHE_GB, DISK_CACHE_BLOCKS, DISK_DIR,
  /// DIRECT_IO, MODEL, REVISION, PEER_LISTEN, FLEET_KEY, FLEET_KEY_FILE, PEER_TLS or NIXL_LIBRARY. Throws
  /// std::invalid_argument, naming the variable, for a bad value.
  static TierOptions from_environment();
};

struct TierWorkerOptions {
  /// This rank's shard of the KV cache.
  std::shared_ptr<gpu::Storage> device;
  TierOptions tiers;

  std::uint32_t rank = 0;
  std::uint32_t ranks = 1;
  /// The leader's address, which may come up later. Empty if a manager in this process uses the worker directly.
  std::string leader;
  /// Must equal the leader's.
  std::string group;
};

class TierWorker final : public TierStorage {
 public:
  /// Allocates the tiers. Throws std::invalid_argument for bad options, and std::runtime_error if memory is short or
  /// the folder is unusable or in use.
  explicit TierWorker(const TierWorkerOptions& options);
  /// Waits until no copy reads or writes a block any more.
  ~TierWorker() override;

  /// A copy to or from the device waits for the work that this stream has been given when the copy is ordered. So
  /// commit a block once its kernels are launched; they need not have ended. At first it is the default stream.
  void set_compute_stream(gpu::Stream stream);

  /// The host tier's memory; null if there is none.
  std::shared_ptr<gpu::Storage> host() const;

  /// Starts copying some layers of host blocks to the device, so that a model can run its first layers while the later
  /// ones arrive. The blocks come from OffloadSlot::lend(). Throws std::invalid_argument for ids that are not there.
  gpu::Completion load_layers(std::vector<gpu::BlockMove> blocks, gpu::LayerRange layers);

  std::uint32_t capacity(Tier tier) const override;
  std::vector<SavedBlock> saved() override;
  void copy(CopyOrder order, std::function<void(CopyResult)> done) override;
  void clear() override;
  blockmgr::PeerPort* peers() override;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
