#include <kvatlas/blockmgr/worker.hpp>

#include "group/follower.hpp"

namespace kvatlas {

class TierWorker::Impl {
 public:
  explicit Impl(const TierWorkerOptions& options) : shard(options) {
    if (!options.leader.empty()) follower.emplace(shard, options);
  }

  blockmgr::Shard shard;
  std::optional<blockmgr::Follower> follower;
};

TierWorker::TierWorker(const TierWorkerOptions& options) {
  if (options.leader.empty() && options.ranks > 1) {
    throw std::invalid_argument("a worker that is one of several ranks needs the leader's address");
  }
  impl_ = std::make_unique<Impl>(options);
}

TierWorker::~TierWorker() = default;

void TierWorker::set_compute_stream(gpu::Stream stream) { impl_->shard.set_compute_stream(stream); }
std::shared_ptr<gpu::Storage> TierWorker::host() const { return impl_->shard.storage(Tier::host); }

gpu::Completion TierWorker::load_layers(std::vector<gpu::BlockMove> blocks, gpu::LayerRange layers) {
  return impl_->shard.load_layers(std::move(blocks), layers);
}

std::uint32_t TierWorker::capacity(Tier tier) const { return impl_->shard.capacity(tier); }
std::vector<SavedBlock> TierWorker::saved() { return impl_->shard.saved(); }
void TierWorker::clear() { impl_->shard.clear(); }
blockmgr::PeerPort* TierWorker::peers() { return impl_->shard.peers(); }

void TierWorker::copy(CopyOrder order, std::function<void(CopyResult)> done) {
  impl_->shard.copy(std::move(order), done);
}

}  // namespace kvatlas
