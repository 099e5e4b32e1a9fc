#include "cache.hpp"

#include <fmt/core.h>

namespace kvatlas::blockmgr {
namespace {

constexpr std::chrono::seconds closing_time{10};

PeerPort* peers_of(const BlockManagerOptions& options) { return options.storage ? options.storage->peers() : nullptr; }

}  // namespace

Cache::Cache(const BlockManagerOptions& options, const Capacities& capacities, EventSink* events)
    : block_size(options.block_size),
      device_id_limit(options.storage ? options.storage->capacity(Tier::device) : options.device_blocks),
      peer_info(peers_of(options) != nullptr ? peers_of(options)->info() : PeerInfo{}),
      tiers(capacities, events, peers_of(options) != nullptr),
      courier(tiers, options.storage),
      offloader(tiers, courier, device_id_limit, options.disk_filter),
      read_ahead(tiers, courier, offloader),
      fetcher(tiers, courier, offloader),
      lender(tiers, peers_of(options)) {}

LowerBlock Cache::find_below(SequenceHash hash, Seal seal) {
  if (!courier.usable()) return {};
  for (const Tier tier : {Tier::host, Tier::disk}) {
    const BlockPool& pool = tiers.pool(tier);
    const NodeId node = pool.find_held(hash);
    if (node != no_node && tiers.admits(tier, pool[node].block, seal)) return {tier, node, pool[node].block};
  }
  return {};
}

void Cache::take_device_blocks(Lock& lock, std::size_t count, std::vector<BlockId>& out) {
  tiers.take(Tier::device, count, out);
  offloader.reclaim(lock, std::span(out).last(count));
}

void Cache::onboard(std::span<const LowerBlock> sources, std::span<const NodeId> targets,
                    std::span<const BlockId> blocks, const std::function<void(const Job&, std::size_t)>& done) {
  for (std::size_t next = 0; next < sources.size();) {
    Job job{.from = sources[next].tier, .to = Tier::device};
    if (done) job.done = [done, first = next](const Job& ended) { done(ended, first); };
    for (; next < sources.size() && sources[next].tier == job.from && job.copies.size() < max_job_blocks; ++next) {
      const NodeId target = targets.empty() ? no_node : targets[next];
      job.copies.push_back({sources[next].node, target, sources[next].block, blocks[next]});
    }
    courier.send(std::move(job));
  }
}

void Cache::measure_disk(std::size_t blocks) {
  if (!courier.usable()) return;
  BlockPool& disk = tiers.pool(Tier::disk);
  Job job{.from = Tier::disk, .to = Tier::disk};
  for (const NodeId node : disk.sample(std::min(blocks, max_job_blocks))) {
    disk.pin(node);
    job.copies.push_back({node, no_node, disk[node].block, disk[node].block});
  }
  if (!job.copies.empty()) courier.send(std::move(job));
}

void Cache::check_device_blocks(std::span<const BlockId> blocks) const {
  for (const BlockId block : blocks) {
    if (static_cast<std::uint32_t>(block) >= device_id_limit) {
      throw std::invalid_argument(fmt::format("there is no device block {}: the device has {} blocks",
                                              static_cast<std::uint32_t>(block), device_id_limit));
    }
  }
}

bool Cache::drain(Lock& lock, std::chrono::milliseconds timeout) {
  const auto idle = [&] { return offloader.idle() && courier.jobs_under_way() == 0; };
  return idle() || tiers.changed.wait_for(lock, timeout, idle);
}

void Cache::reset(Lock& lock) {
  offloader.drop_queued();
  read_ahead.cancel_all();
  fetcher.cancel_all();
  tiers.clear();
  tiers.changed.notify_all();
  const std::shared_ptr<TierStorage> storage = courier.storage();
  if (!storage) return;
  // A write that ended after the disk was cleared would bring its block back at the next start.
  offloader.pause();
  tiers.changed.wait(lock, [&] { return !offloader.writing_to_disk(); });
  lock.unlock();
  std::exception_ptr failure;
  try {
    storage->clear();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  lock.lock();
  offloader.resume();
  if (failure) std::rethrow_exception(failure);
}

void Cache::close(Lock& lock) {
  read_ahead.cancel_all();
  fetcher.cancel_all();
  lock.unlock();
  lender.close();
  lock.lock();
  drain(lock, closing_time);
  offloader.drop_queued();
  courier.close(lock);
  tiers.stop_events();
}

}  // namespace kvatlas::blockmgr
