#include "courier.hpp"

#include "base/log.hpp"
#include "shard.hpp"

namespace kvatlas::blockmgr {
namespace {

constexpr std::chrono::seconds warning_interval{10};
constexpr std::size_t min_timed_blocks = 8;

}  // namespace

Courier::~Courier() {
  if (!storage_) return;
  Lock lock(tiers_.mutex);
  close(lock);
}

void Courier::send(Job job) {
  ++jobs_under_way_;
  if (job.is_read()) reads_[index_of(job.from)].pending_blocks += job.copies.size();
  for (Copy& copy : job.copies) {
    if (copy.source != no_node) copy.seal = tiers_.seal(job.from, copy.from);
  }
  if (!storage_ && !closed_) return finish(job, {});
  const auto shared = std::make_shared<Job>(std::move(job));
  if (!closed_ && thread_.post([this, job = shared]() mutable { start(std::move(job)); })) return;
  finish(*shared, total_failure(shared->copies.size(), {}));
}

void Courier::start(std::shared_ptr<Job> job) {
  CopyOrder order{.from = job->from, .to = job->to, .peer = job->peer};
  if (job->is_fetch()) order.timeout = std::chrono::floor<std::chrono::microseconds>(job->deadline - Clock::now());
  order.blocks.reserve(job->copies.size());
  Lock lock(tiers_.mutex);
  for (const Copy& copy : job->copies) {
    const BlockKey key = copy.source != no_node ? tiers_.key(job->from, copy.source) : tiers_.key(job->to, copy.target);
    order.blocks.push_back({copy.from, copy.to, key, copy.seal});
  }
  lock.unlock();
  storage_->copy(std::move(order), [this, job = std::move(job)](const CopyResult& result) {
    const Lock finishing(tiers_.mutex);
    // A source may have evicted a block since the router last heard from it, and that is no fault.
    if (!result.failed.empty() && result.outcome != FetchOutcome::missing) report(*job, result);
    finish(*job, result);
  });
}

void Courier::report(const Job& job, const CopyResult& result) {
  const auto now = Clock::now();
  if (now < quiet_until_) return;
  quiet_until_ = now + warning_interval;
  log::warn("{} of {} blocks were not copied from {} to {}, and count as misses: {}", result.failed.size(),
            job.copies.size(), job.is_fetch() ? "a peer" : tier_name(job.from), tier_name(job.to), result.error);
}

void Courier::count(const Job& job, const CopyResult& result) {
  const auto arrived = static_cast<std::size_t>(std::ranges::count(job.copies, true, &Copy::arrived));
  if (job.is_fetch()) {
    tiers_.peer_stats.fetched_blocks += arrived;
    return;
  }
  TierStats& counters = tiers_.counters(job.is_read() ? job.from : job.to);
  counters.failed += job.copies.size() - arrived;
  if (!job.is_read()) {
    counters.offloaded += arrived;
    return;
  }
  if (job.to == Tier::device) counters.onboarded += arrived;
  ReadStats& reads = reads_[index_of(job.from)];
  reads.pending_blocks -= job.copies.size();
  if (result.failed.empty() && arrived >= min_timed_blocks && result.read_time.count() > 0) {
    reads.timed_blocks += arrived;
    reads.seconds += std::chrono::duration<double>(result.read_time).count();
  }
}

void Courier::limit_growth(const Job& job, const CopyResult& result) {
  BlockPool& disk = tiers_.pool(Tier::disk);
  if (result.no_room) {
    BlockId lowest = no_block;
    for (const Copy& copy : job.copies) lowest = copy.arrived ? lowest : std::min(lowest, copy.to);
    growth_limit_.refused(lowest, disk, Clock::now());
  }
  growth_limit_.tick(disk, Clock::now());
}

void Courier::finish(Job& job, const CopyResult& result) {
  for (std::size_t i = 0; i < job.copies.size(); ++i)
    job.copies[i].arrived = !job.source_intact || job.source_intact(i);
  for (const std::uint32_t position : result.failed) {
    if (position < job.copies.size()) job.copies[position].arrived = false;
  }
  job.outcome = result.outcome;
  for (std::size_t i = 0; i < std::min(result.seals.size(), job.copies.size()); ++i)
    job.copies[i].seal = result.seals[i];
  count(job, result);
  BlockPool& targets = tiers_.pool(job.to);
  for (const Copy& copy : job.copies) {
    // A block that could not be loaded must miss from now on, or its request would try for ever.
    if (job.is_read() && !copy.arrived) tiers_.lose(job.from, copy.source);
    if (copy.target == no_node) continue;
    targets[copy.target].pending = false;
    if (copy.arrived) {
      tiers_.fill(job.to, copy.target, copy.to, copy.seal);
    } else {
      targets.give_back(copy.to);
    }
  }
  tiers_.flush();
  for (const Copy& copy : job.copies) {
    tiers_.pool(job.from).unpin(copy.source);
    targets.unpin(copy.target);
  }
  if (job.to == Tier::disk && !job.is_read() && storage_) limit_growth(job, result);
  --jobs_under_way_;
  if (job.done) job.done(job);
  tiers_.changed.notify_all();
}

void Courier::close(Lock& lock) {
  closed_ = true;
  tiers_.changed.wait(lock, [&] { return jobs_under_way_ == 0; });
  lock.unlock();
  thread_.close();
  lock.lock();
  std::shared_ptr<TierStorage> storage = std::move(storage_);
  lock.unlock();
  storage.reset();
  lock.lock();
}

}  // namespace kvatlas::blockmgr
