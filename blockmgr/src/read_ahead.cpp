#include "read_ahead.hpp"

namespace kvatlas::blockmgr {

void ReadAhead::add(const void* owner, const Run& run, std::span<const Leaf> leaves, Priority priority) {
  BlockPool& host = tiers_.pool(Tier::host);
  if (host.capacity() == 0) return;
  std::vector<NodeId> path;
  NodeId node = no_node;
  for (std::size_t i = 0; i < run.hashes.size(); ++i) {
    node = path.emplace_back(host.extend(node, run.hashes[i], run.locals[i], priority));
    enqueue(owner, node);
  }
  for (const Leaf& leaf : leaves) {
    if (leaf.parent >= path.size()) continue;
    host.pin(path[leaf.parent]);
    const NodeId child = host.extend(path[leaf.parent], leaf.hash, leaf.local, priority);
    enqueue(owner, child);
    host.unpin(child);
  }
  host.unpin(node);
  pump();
}

void ReadAhead::enqueue(const void* owner, NodeId target) {
  BlockPool& host = tiers_.pool(Tier::host);
  BlockPool& disk = tiers_.pool(Tier::disk);
  if (host[target].held() || host[target].detached || queue_.size() >= host.capacity()) return;
  const NodeId source = disk.find_held(host[target].hash);
  if (source == no_node) return;
  disk.pin(source);
  host.pin(target);
  queue_.push_back({owner, source, target});
}

void ReadAhead::drop(const Queued& queued) {
  tiers_.pool(Tier::disk).unpin(queued.source);
  tiers_.pool(Tier::host).unpin(queued.target);
}

void ReadAhead::cancel(const void* owner) {
  for (const Queued& queued : queue_) {
    if (queued.owner == owner) drop(queued);
  }
  std::erase_if(queue_, [&](const Queued& queued) { return queued.owner == owner; });
}

void ReadAhead::cancel_all() {
  for (const Queued& queued : std::exchange(queue_, {})) drop(queued);
}

void ReadAhead::pump() {
  // A job may end inside send(), and must not start the next from there.
  if (std::exchange(pumping_, true)) return;
  BlockPool& host = tiers_.pool(Tier::host);
  const BlockPool& disk = tiers_.pool(Tier::disk);
  while (!queue_.empty() && jobs_ < max_read_ahead_jobs) {
    Job job{.from = Tier::disk, .to = Tier::host};
    for (; !queue_.empty() && job.copies.size() < read_ahead_job_blocks; queue_.pop_front()) {
      const Queued& next = queue_.front();
      Node& target = host[next.target];
      if (target.held() || target.pending || !disk[next.source].held() || job.copies.size() >= host.available() ||
          !courier_.usable()) {
        drop(next);
        continue;
      }
      target.pending = true;
      job.copies.push_back({next.source, next.target, disk[next.source].block});
    }
    if (job.copies.empty()) break;
    std::vector<BlockId> room;
    tiers_.take(Tier::host, job.copies.size(), room);
    for (std::size_t i = 0; i < room.size(); ++i) job.copies[i].to = room[i];
    job.done = [this](const Job&) {
      --jobs_;
      pump();
      offloader_.pump();  // a write to the disk may have been waiting for one of these host blocks
    };
    ++jobs_;
    courier_.send(std::move(job));
  }
  pumping_ = false;
}

}  // namespace kvatlas::blockmgr
