// Holds one tensor-parallel rank's part of every block, in all tiers, and copies it between them. It is thread-safe.
#pragma once

#include <kvatlas/blockmgr/worker.hpp>

#include "base/time.hpp"
#include "disk/disk_index.hpp"
#include "disk/disk_space.hpp"
#include "peer/node.hpp"

#include <array>
#include <atomic>

namespace kvatlas::blockmgr {

/// The result of an order of this many blocks, none of which arrived.
CopyResult total_failure(std::size_t blocks, std::string error);

class Shard {
 public:
  explicit Shard(const TierWorkerOptions& options);

  /// Null if the tier is absent.
  const std::shared_ptr<gpu::Storage>& storage(Tier tier) const { return tiers_.at(static_cast<std::size_t>(tier)); }
  std::uint32_t capacity(Tier tier) const { return storage(tier) ? storage(tier)->layout().blocks() : 0; }

  void set_compute_stream(gpu::Stream stream) { compute_stream_ = stream; }

  /// Null unless it has peers.
  PeerPort* peers() const { return peers_.get(); }

  /// As TierStorage::copy(), except that no write begins after `deadline`. Returns the transfer, unless the order
  /// is a fetch or failed at once.
  std::optional<gpu::Completion> copy(CopyOrder order, const std::function<void(CopyResult)>& done,
                                      std::optional<Time> deadline = {});

  gpu::Completion load_layers(std::vector<gpu::BlockMove> blocks, gpu::LayerRange layers);

  std::vector<SavedBlock> saved() const { return index_ ? index_->saved() : std::vector<SavedBlock>(); }
  void clear() {
    if (index_) index_->clear();
  }

 private:
  struct Plan;

  void open_disk(const TierWorkerOptions& options, std::uint32_t blocks);
  gpu::Transfer prepare(Plan& plan);
  CopyResult conclude(const Plan& plan, const gpu::TransferResult& result);
  gpu::Fence after_compute() const;
  void open_peers(const TierWorkerOptions& options);
  std::size_t stage(std::span<const LentBlock> blocks, const std::shared_ptr<gpu::Storage>& memory);

  std::optional<PrivateFile> block_file_;
  std::optional<DiskSpace> space_;
  std::optional<DiskIndex> index_;
  std::array<std::shared_ptr<gpu::Storage>, tier_count> tiers_;
  std::atomic<gpu::Stream> compute_stream_{};
  /// When the last read from each tier ended.
  std::array<std::atomic<Time>, tier_count> read_until_{};
  /// These two are declared last, so that their transfers end before the other members are destroyed.
  gpu::TransferEngine engine_;
  std::unique_ptr<peer::Node> peers_;
};

}  // namespace kvatlas::blockmgr
