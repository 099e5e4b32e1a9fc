#include "offloader.hpp"

namespace kvatlas::blockmgr {
namespace {

constexpr std::size_t min_filter_blocks = std::size_t{1} << 16;
constexpr std::size_t max_filter_blocks = std::size_t{1} << 24;

}  // namespace

Offloader::Offloader(TierPools& tiers, Courier& courier, std::uint32_t device_blocks, bool disk_filter)
    : tiers_(tiers), courier_(courier) {
  const std::size_t host = tiers.pool(Tier::host).capacity();
  const std::size_t disk = tiers.pool(Tier::disk).capacity();
  if (host + disk > 0) device_uses_.resize(device_blocks);
  if (disk > 0 && disk_filter) {
    filter_.emplace(std::clamp(4 * (device_blocks + host + disk), min_filter_blocks, max_filter_blocks));
  }
}

void Offloader::offer(const Offer& offer, Trail& trail) {
  if (device_uses_.empty() || offer.run.hashes.empty() || !courier_.usable()) return;
  auto& [host, disk] = lanes_;
  if (!offer.device_blocks.empty() && tiers_.pool(Tier::host).capacity() > 0) {
    enqueue(host, offer, offer.run.hashes.size(), trail[index_of(Tier::host)]);
  }
  if (tiers_.pool(Tier::disk).capacity() > 0) {
    enqueue(disk, offer, admitted_to_disk(offer), trail[index_of(Tier::disk)]);
  }
  pump();
}

// A block brings the blocks before it along, since it is of no use without them.
std::size_t Offloader::admitted_to_disk(const Offer& offer) {
  if (!filter_) return offer.run.hashes.size();
  std::size_t admitted = 0;
  for (std::size_t i = offer.counted; i < offer.run.hashes.size(); ++i) {
    if (filter_->used_before(offer.run.hashes[i])) admitted = i + 1;
  }
  return admitted;
}

void Offloader::enqueue(Lane& lane, const Offer& offer, std::size_t wanted, NodeId& trail) {
  BlockPool& pool = tiers_.pool(lane.tier);
  const Run& run = offer.run;
  std::uint64_t& dropped = tiers_.counters(lane.tier).offloads_dropped;
  NodeId node = run.parent ? pool.find(*run.parent) : no_node;
  if (run.parent && node == no_node) {
    dropped += wanted;
    return;
  }
  pool.pin(node);
  std::deque<Queued>* queue = nullptr;
  for (std::size_t i = 0; i < run.hashes.size(); ++i) {
    pool.prefetch_ahead(run.hashes, i);
    const bool may_queue = i < wanted && lane.queued < max_queued_offloads;
    if (!may_queue && pool.find_child(node, run.hashes[i]) == no_node) {
      dropped += wanted - std::min(wanted, i);
      break;
    }
    node = pool.extend(node, run.hashes[i], run.locals[i], offer.priority);
    if (!may_queue || pool[node].held() || pool[node].pending || pool[node].detached) continue;
    pool[node].pending = true;
    pool.pin(node);
    const BlockId block = offer.device_blocks.empty() ? no_block : offer.device_blocks[i];
    if (lane.tier == Tier::host) ++use_of(lane.tier, block).readers;
    if (queue == nullptr) queue = &lane.queues[offer.priority];
    queue->push_back({node, block, block == no_block ? 0 : use_of(lane.tier, block).version, run.seal(i)});
    ++lane.queued;
  }
  pool.unpin(std::exchange(trail, node));
}

void Offloader::release(Trail& trail) {
  for (const Lane& lane : lanes_) tiers_.pool(lane.tier).unpin(std::exchange(trail[index_of(lane.tier)], no_node));
}

void Offloader::pump() {
  if (pauses_ > 0) return;
  // A simulated job ends inside send(), and must not start the next from there.
  ++pauses_;
  for (Lane& lane : lanes_) {
    while (lane.queued > 0 && lane.jobs < max_offload_jobs && start_job(lane)) {
    }
  }
  --pauses_;
}

bool Offloader::start_job(Lane& lane) {
  BlockPool& targets = tiers_.pool(lane.tier);
  BlockPool& host = tiers_.pool(Tier::host);
  Job job{.to = lane.tier};
  std::vector<Queued> taken;
  bool waits_for_host = false;
  while (lane.queued > 0 && job.copies.size() < max_job_blocks) {
    const Queued next = lane.queues.begin()->second.front();
    const Node& target = targets[next.target];
    NodeId source = lane.tier == Tier::disk ? host.find(target.hash) : no_node;
    if (source != no_node && !host[source].held()) {
      waits_for_host = host[source].pending;
      if (waits_for_host) break;
      source = no_node;
    }
    const bool on_device =
        next.device_block != no_block && use_of(lane.tier, next.device_block).version == next.device_version;
    const bool parent_lost =
        target.parent != no_node && !targets[target.parent].held() && !targets[target.parent].pending;
    if ((source == no_node && !on_device) || parent_lost || target.held() || job.copies.size() >= targets.available() ||
        !courier_.usable()) {
      drop_next(lane);
      continue;
    }
    const Tier from = source == no_node ? Tier::device : Tier::host;
    const bool direct_write = from == Tier::device && lane.tier == Tier::disk;
    if (!job.copies.empty() && from != job.from) break;
    if (direct_write && job.copies.size() == max_direct_write_blocks) break;
    job.from = from;
    taken.push_back(pop(lane));
    host.pin(source);
    if (direct_write) ++use_of(lane.tier, next.device_block).readers;
    const BlockId block = source == no_node ? next.device_block : host[source].block;
    job.copies.push_back({.source = source, .target = next.target, .from = block, .seal = next.seal});
  }
  if (job.copies.empty()) return !waits_for_host;

  std::vector<BlockId> room;
  tiers_.take(lane.tier, job.copies.size(), room);
  for (std::size_t i = 0; i < room.size(); ++i) job.copies[i].to = room[i];
  if (lane.tier == Tier::host) {
    job.source_intact = [this, taken = std::move(taken)](std::size_t i) {
      return use_of(Tier::host, taken[i].device_block).version == taken[i].device_version;
    };
  }
  job.done = [this, &lane](const Job& done) {
    for (const Copy& copy : done.copies) {
      if (done.from == Tier::device) --use_of(lane.tier, copy.from).readers;
    }
    --lane.jobs;
    pump();
  };
  ++lane.jobs;
  courier_.send(std::move(job));
  return true;
}

Offloader::Queued Offloader::pop(Lane& lane) {
  const auto queue = lane.queues.begin();
  const Queued next = queue->second.front();
  queue->second.pop_front();
  if (queue->second.empty()) lane.queues.erase(queue);
  --lane.queued;
  return next;
}

void Offloader::drop_next(Lane& lane) {
  const Queued next = pop(lane);
  if (lane.tier == Tier::host) --use_of(lane.tier, next.device_block).readers;
  BlockPool& pool = tiers_.pool(lane.tier);
  pool[next.target].pending = false;
  pool.unpin(next.target);
  ++tiers_.counters(lane.tier).offloads_dropped;
  tiers_.changed.notify_all();
}

void Offloader::drop_queued() {
  for (Lane& lane : lanes_) {
    while (lane.queued > 0) drop_next(lane);
  }
}

void Offloader::resume() {
  --pauses_;
  pump();
}

void Offloader::reclaim(Lock& lock, std::span<const BlockId> device_blocks, std::optional<Duration> patience) {
  if (device_uses_.empty()) return;
  for (const BlockId block : device_blocks) ++use_of(Tier::disk, block).version;
  const Time deadline = patience ? Clock::now() + *patience : Time{};
  for (const BlockId block : device_blocks) {
    DeviceUse& use = use_of(Tier::host, block);
    const auto unread = [&] { return use.readers == 0; };
    if (!patience) {
      tiers_.changed.wait(lock, unread);
    } else if (!tiers_.changed.wait_until(lock, deadline, unread)) {
      ++use.version;
    }
    // The disk would record overwritten bytes as valid, and serve them after a restart.
    tiers_.changed.wait(lock, [&] { return use_of(Tier::disk, block).readers == 0; });
  }
}

}  // namespace kvatlas::blockmgr
