#include "fetcher.hpp"

#include <utility>

#include "peer/protocol.hpp"

namespace kvatlas::blockmgr {
namespace {

/// Until a source has shown that it works.
constexpr std::size_t first_jobs = 2;

bool is_fault_of_source(FetchOutcome outcome) {
  return outcome != FetchOutcome::complete && outcome != FetchOutcome::no_room && outcome != FetchOutcome::cancelled;
}

}  // namespace

void Fetcher::start(FetchOrder order, Done done) {
  BlockPool& host = tiers_.pool(Tier::host);
  std::erase(order.sources, "");
  if (!tiers_.has_peers()) return conclude({FetchOutcome::cancelled}, done);
  if (order.sources.empty()) return conclude({FetchOutcome::unreachable}, done);
  if (fetches_.size() >= max_open_fetches) return conclude({FetchOutcome::busy}, done);
  // One block beyond the tier's size is enough to end the fetch for want of room.
  order.blocks.resize(std::min(order.blocks.size(), host.capacity() + 1));
  order.timeout = std::clamp<std::chrono::milliseconds>(order.timeout, {}, max_fetch_timeout);

  const auto fetch = fetches_.insert(fetches_.end(), {std::move(order), std::move(done), Clock::now()});
  fetch->hashes = sequence_hashes(fetch->order.blocks);
  NodeId node = no_node;
  for (std::size_t i = 0; i < fetch->hashes.size(); ++i) {
    node = fetch->path.emplace_back(host.extend(node, fetch->hashes[i], fetch->order.blocks[i], 0));
  }
  while (fetch->first < fetch->path.size() && !lacks(*fetch, fetch->first)) ++fetch->first;
  fetch->next = fetch->first;
  advance(fetch);
}

bool Fetcher::lacks(const Fetch& fetch, std::size_t block) const {
  const Node& node = tiers_.pool(Tier::host)[fetch.path[block]];
  return !node.held() && !node.detached && tiers_.pool(Tier::device).find_held(node.hash) == no_node &&
         tiers_.pool(Tier::disk).find_held(node.hash) == no_node;
}

bool Fetcher::relies_on_another(const Fetch& fetch) const {
  if (std::ranges::none_of(fetches_, [](const Fetch& other) { return other.jobs > 0; })) return false;
  for (std::size_t block = fetch.first; block < fetch.path.size(); ++block) {
    if (tiers_.pool(Tier::host)[fetch.path[block]].pending && lacks(fetch, block)) return true;
  }
  return false;
}

void Fetcher::advance(Place fetch) {
  FetchResult& result = fetch->result;
  const bool has_time = Clock::now() < fetch->started + fetch->order.timeout;
  if (fetch->jobs == 0 && is_fault_of_source(result.outcome) && has_time &&
      fetch->source + 1 < fetch->order.sources.size()) {
    ++fetch->source;
    result.outcome = FetchOutcome::complete;
  }
  if (fetch->jobs == 0) fetch->next = fetch->first;
  // A job may end inside send(). This count keeps it from ending the fetch from there.
  ++fetch->jobs;
  while (result.outcome == FetchOutcome::complete &&
         fetch->jobs <= (result.blocks == 0 ? first_jobs : max_jobs_a_fetch) && start_job(fetch)) {
  }
  if (--fetch->jobs > 0 || (result.outcome == FetchOutcome::complete && relies_on_another(*fetch))) return;

  result.took = std::chrono::ceil<std::chrono::microseconds>(Clock::now() - fetch->started);
  if (!fetch->path.empty()) tiers_.pool(Tier::host).unpin(fetch->path.back());
  conclude(result, fetch->done);
  fetches_.erase(fetch);
}

bool Fetcher::start_job(Place fetch) {
  BlockPool& host = tiers_.pool(Tier::host);
  Job job{.from = Tier::host,
          .to = Tier::host,
          .peer = fetch->order.sources[fetch->source],
          .deadline = fetch->started + fetch->order.timeout};
  for (; fetch->next < fetch->path.size() && job.copies.size() < peer::max_request_blocks; ++fetch->next) {
    const NodeId target = fetch->path[fetch->next];
    if (host[target].pending || !lacks(*fetch, fetch->next)) continue;
    if (!courier_.usable() || job.copies.size() >= host.available()) {
      fetch->result.outcome = courier_.usable() ? FetchOutcome::no_room : FetchOutcome::cancelled;
      break;
    }
    host[target].pending = true;
    host.pin(target);
    job.copies.push_back({.target = target});
  }
  if (job.copies.empty()) return false;

  std::vector<BlockId> room;
  tiers_.take(Tier::host, job.copies.size(), room);
  for (std::size_t i = 0; i < room.size(); ++i) job.copies[i].to = room[i];
  job.done = [this, fetch](const Job& ended) { job_ended(fetch, ended); };
  ++fetch->jobs;
  courier_.send(std::move(job));
  return true;
}

void Fetcher::job_ended(Place fetch, const Job& job) {
  --fetch->jobs;
  fetch->result.blocks += static_cast<std::uint32_t>(std::ranges::count(job.copies, true, &Copy::arrived));
  if (fetch->result.outcome == FetchOutcome::complete) fetch->result.outcome = job.outcome;
  advance(fetch);
  if (!std::exchange(is_waking_, true)) {
    for (auto other = fetches_.begin(); other != fetches_.end();) {
      const Place waiting = other++;
      if (waiting->jobs == 0) advance(waiting);
    }
    is_waking_ = false;
  }
  offloader_.pump();  // a write to the disk may have been waiting for one of these host blocks
}

void Fetcher::conclude(const FetchResult& result, const Done& done) {
  ++tiers_.peer_stats.fetches.at(static_cast<std::size_t>(result.outcome));
  if (done) done(result);
  tiers_.changed.notify_all();
}

void Fetcher::cancel_all() {
  for (Fetch& fetch : fetches_) fetch.result.outcome = FetchOutcome::cancelled;
}

std::optional<Time> Fetcher::awaited_until() const {
  std::optional<Time> until;
  for (const Fetch& fetch : fetches_) {
    if (fetch.order.awaited) until = std::max(until, std::optional(fetch.started + fetch.order.timeout));
  }
  return until;
}

std::optional<Time> Fetcher::awaited_until(std::span<const SequenceHash> chain) const {
  std::optional<Time> until;
  for (const Fetch& fetch : fetches_) {
    // Chains that agree in one sequence hash agree in all before it.
    const auto shared =
        static_cast<std::size_t>(std::ranges::partition_point(chain.first(std::min(chain.size(), fetch.hashes.size())),
                                                              [&](const SequenceHash& hash) {
                                                                return hash == fetch.hashes[&hash - chain.data()];
                                                              }) -
                                 chain.begin());
    std::size_t end = shared;
    while (fetch.order.awaited && end > fetch.first && !lacks(fetch, end - 1)) --end;
    if (!fetch.order.awaited || end <= fetch.first) continue;
    const double share =
        static_cast<double>(shared - fetch.first) / static_cast<double>(fetch.path.size() - fetch.first);
    const Time deadline = fetch.started + std::chrono::round<Duration>(fetch.order.timeout * share);
    if (Clock::now() < deadline) until = std::max(until, std::optional(deadline));
  }
  return until;
}

}  // namespace kvatlas::blockmgr
