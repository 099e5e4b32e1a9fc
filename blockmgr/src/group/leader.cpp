#include <kvatlas/blockmgr/leader.hpp>

#include "base/decode_error.hpp"
#include "base/log.hpp"
#include "base/time.hpp"
#include "events/block_hashing.hpp"
#include "link.hpp"
#include "messages.hpp"
#include "rank_loans.hpp"
#include "shard.hpp"

#include <algorithm>
#include <condition_variable>
#include <future>
#include <map>
#include <unordered_map>

namespace kvatlas {

using blockmgr::Command;
using blockmgr::Report;
using blockmgr::WorkerTime;

class TierLeader::Impl final : public blockmgr::PeerPort {
 public:
  /// The answers of all ranks to one command, merged.
  struct Outcome {
    CopyResult result;
    std::optional<std::vector<SavedBlock>> saved;
  };

  explicit Impl(const TierLeaderOptions& options)
      : options_(options), ranks_(options.ranks), link_(blockmgr::Link::Role::leader, options.address) {
    link_.start({.message = [this](const std::string& peer, std::string_view message) { receive(peer, message); },
                 .tick = [this] { expire(Clock::now()); }});
  }

  ~Impl() {
    link_.stop();
    for (auto& [id, pending] : pending_) pending.done({blockmgr::total_failure(pending.blocks, "the leader stopped")});
  }

  void wait_for_workers() {
    std::unique_lock lock(mutex_);
    const auto absent = [&] { return std::ranges::find(ranks_, "", &Rank::peer); };
    const Time deadline = Clock::now() + options_.start_timeout;
    while (!joined_.wait_until(lock, std::min(deadline, Clock::now() + wait_slice),
                               [&] { return absent() == ranks_.end(); })) {
      if (Clock::now() < deadline) {
        lock.unlock();
        if (options_.while_waiting) options_.while_waiting();
        lock.lock();
        continue;
      }
      throw std::runtime_error(fmt::format(
          "rank {} of {} did not reach the leader at {} within {} ms: {}", absent() - ranks_.begin(), ranks_.size(),
          options_.address, options_.start_timeout.count(),
          last_refusal_.empty() ? "see that rank's log, and check that it has this address" : last_refusal_));
    }
    for (const Rank& rank : ranks_) {
      for (std::size_t tier = 0; tier < tier_count; ++tier) capacity[tier] = std::min(capacity[tier], rank.holds[tier]);
    }
    join_peer_infos();
    usable = true;
  }

  PeerInfo info() const override { return peer_; }
  void lend_through(blockmgr::Lend lend) override { loans_.lend_through(std::move(lend)); }

  void send(Command command, std::function<void(Outcome)> done) {
    const Time now = Clock::now();
    const std::scoped_lock lock(mutex_);
    command.id = ++last_id_;
    Pending& pending = pending_[command.id] = {now + options_.timeout, command.order.blocks.size(), std::move(done)};
    for (const Rank& rank : ranks_) {
      // The report took some time to arrive, so this errs on the early side.
      command.expiry = rank.clock + (now - rank.heard) + options_.timeout / 2;
      pending.waiting.emplace(&rank - ranks_.data(), command.expiry);
      link_.send(rank.peer, encode(command));
    }
  }

  /// Throws std::runtime_error unless every rank succeeds.
  Outcome ask(Command::Kind kind, const char* purpose) {
    const auto answer = std::make_shared<std::promise<Outcome>>();
    send({.kind = kind}, [answer](Outcome outcome) { answer->set_value(std::move(outcome)); });
    Outcome outcome = answer->get_future().get();
    if (outcome.result.error.empty()) return outcome;
    throw std::runtime_error(fmt::format("cannot {}: {}", purpose, outcome.result.error));
  }

  std::array<std::uint32_t, tier_count> capacity{UINT32_MAX, UINT32_MAX, UINT32_MAX};
  std::atomic<bool> usable = false;

 private:
  static constexpr std::chrono::milliseconds wait_slice{100};

  struct Rank {
    std::string peer;
    std::array<std::uint32_t, tier_count> holds{};
    PeerInfo info;
    /// Its clock in its last report, and ours when that arrived.
    WorkerTime clock{};
    Time heard;
    /// The last command that it did not answer in time, while it may yet touch that command's blocks; else 0.
    std::uint64_t overdue = 0;
    WorkerTime overdue_expiry{};
  };

  struct Pending {
    Time deadline;
    std::size_t blocks = 0;
    std::function<void(Outcome)> done;
    /// The ranks that have not answered, with the expiry that each was given.
    std::map<std::size_t, WorkerTime> waiting;
    Outcome outcome;
  };

  void join_peer_infos() {
    const auto has_peers = [](const Rank& rank) { return !rank.info.address.empty(); };
    if (std::ranges::none_of(ranks_, has_peers)) return;
    if (const auto lone = std::ranges::find_if_not(ranks_, has_peers); lone != ranks_.end()) {
      throw std::runtime_error(fmt::format("rank {} does not listen for peers, and others do", lone - ranks_.begin()));
    }
    peer_ = ranks_.front().info;
    for (const Rank& rank : std::span(ranks_).subspan(1)) {
      peer_.address += "," + rank.info.address;
      peer_.family = hash_bytes(std::to_string(rank.info.family), peer_.family);
      peer_.fetches &= rank.info.fetches;
    }
  }

  /// Empty if the report comes from a member of the group, or from one that may join.
  std::string why_refused(const std::string& peer, const Report& report) const {
    if (report.group != options_.group) {
      return fmt::format("a worker of group '{}' came to the leader of group '{}'", report.group, options_.group);
    }
    if (report.ranks != ranks_.size() || report.rank >= ranks_.size()) {
      return fmt::format("a worker is rank {} of {}, but the group has {}", report.rank, report.ranks, ranks_.size());
    }
    const std::string& known = ranks_[report.rank].peer;
    if (known.empty() || known == peer) return {};
    return fmt::format("a second worker claims rank {}; if that rank was restarted, restart the leader", report.rank);
  }

  void receive(const std::string& peer, std::string_view message) {
    Report report;
    std::string refusal;
    try {
      report = blockmgr::decode_report(message);
    } catch (const DecodeError& error) {
      refusal = error.what();
    }
    std::unique_lock lock(mutex_);
    if (refusal.empty()) refusal = why_refused(peer, report);
    if (!refusal.empty()) {
      link_.send(peer, encode(Command{.kind = Command::Kind::refusal, .text = refusal}));
      if (last_refusal_.empty()) log::warn("{}", refusal);
      last_refusal_ = refusal;
      return;
    }
    // The block manager's lock must not be taken under this one.
    lock.unlock();
    if (const std::optional<Command> loan = loans_.update(report)) link_.send(peer, encode(*loan));
    lock.lock();

    Rank& rank = ranks_[report.rank];
    if (rank.peer.empty()) {
      rank = {.peer = peer, .holds = report.capacity, .info = report.peer};
      joined_.notify_all();
    }
    rank.clock = report.now;
    rank.heard = Clock::now();
    if (report.now > rank.overdue_expiry && (report.oldest_copy == 0 || report.oldest_copy > rank.overdue)) {
      rank.overdue = 0;
    }

    const auto found = pending_.find(report.answers);
    if (found == pending_.end() || found->second.waiting.erase(report.rank) == 0) return;
    merge(found->second.outcome, std::move(report));
    if (!found->second.waiting.empty()) return;
    Pending ended = std::move(pending_.extract(found).mapped());
    lock.unlock();
    ended.done(std::move(ended.outcome));
  }

  static void merge(Outcome& outcome, Report report) {
    CopyResult& result = outcome.result;
    result.failed.insert(result.failed.end(), report.result.failed.begin(), report.result.failed.end());
    std::ranges::sort(result.failed);
    result.failed.erase(std::unique(result.failed.begin(), result.failed.end()), result.failed.end());
    result.no_room |= report.result.no_room;
    result.read_time = std::max(result.read_time, report.result.read_time);
    if (!report.result.error.empty()) result.error = fmt::format("rank {}: {}", report.rank, report.result.error);
    if (!outcome.saved) {
      outcome.saved = std::move(report.saved);
      result.outcome = report.result.outcome;
      result.seals = std::move(report.result.seals);
      return;
    }
    merge_fetched(result, report.result);
    std::unordered_map<BlockId, BlockKey> held;
    for (const SavedBlock& block : report.saved) held.emplace(block.id, block.key);
    std::erase_if(*outcome.saved, [&](const SavedBlock& block) {
      const auto same_place = held.find(block.id);
      return same_place == held.end() || same_place->second != block.key;
    });
  }

  /// Each rank has a loan of its own, and the source may have replaced a block between two of them.
  static void merge_fetched(CopyResult& result, const CopyResult& other) {
    result.outcome = std::max(result.outcome, other.outcome);
    const auto agreed =
        static_cast<std::uint32_t>(std::ranges::mismatch(result.seals, other.seals).in1 - result.seals.begin());
    for (std::uint32_t position = agreed; position < result.seals.size(); ++position) result.failed.push_back(position);
    if (agreed < result.seals.size()) result.outcome = std::max(result.outcome, FetchOutcome::missing);
    result.seals.resize(agreed);
  }

  void expire(Time now) {
    std::vector<Pending> expired;
    std::unique_lock lock(mutex_);
    while (!pending_.empty() && pending_.begin()->second.deadline <= now) {
      auto entry = pending_.extract(pending_.begin());
      for (const auto& [rank, expiry] : entry.mapped().waiting) {
        ranks_[rank].overdue = entry.key();
        ranks_[rank].overdue_expiry = expiry;
      }
      expired.push_back(std::move(entry.mapped()));
    }
    if (last_id_ > 0) review_ranks(now);
    lock.unlock();
    for (const Pending& pending : expired) {
      pending.done({blockmgr::total_failure(
          pending.blocks, fmt::format("rank {} did not answer within {} ms", pending.waiting.begin()->first,
                                      options_.timeout.count()))});
    }
  }

  void review_ranks(Time now) {
    const Duration silence = std::max<Duration>(options_.timeout, 10 * blockmgr::status_interval);
    const auto late =
        std::ranges::find_if(ranks_, [&](const Rank& rank) { return rank.overdue != 0 || now - rank.heard > silence; });
    const bool all_well = late == ranks_.end();
    if (usable.exchange(all_well) == all_well) return;
    if (all_well) return log::info("every rank answers again, so the host and disk tiers are back in use");
    log::warn("rank {} is slow or dead, so the host and disk tiers are out of use", late - ranks_.begin());
  }

  const TierLeaderOptions options_;
  std::mutex mutex_;
  std::condition_variable joined_;
  std::vector<Rank> ranks_;
  std::map<std::uint64_t, Pending> pending_;
  std::uint64_t last_id_ = 0;
  std::string last_refusal_;
  PeerInfo peer_;
  blockmgr::RankLoans loans_;
  blockmgr::Link link_;
};

TierLeader::TierLeader(const TierLeaderOptions& options) {
  if (options.ranks == 0 || options.ranks > max_ranks) {
    throw std::invalid_argument(fmt::format("a group has 1 to {} ranks, not {}", max_ranks, options.ranks));
  }
  for (const auto timeout : {options.timeout, options.start_timeout}) {
    if (timeout.count() <= 0 || timeout > std::chrono::hours(24)) {
      throw std::invalid_argument("a leader's timeouts must be above 0 and at most a day");
    }
  }
  impl_ = std::make_unique<Impl>(options);
  impl_->wait_for_workers();
}

TierLeader::~TierLeader() = default;

std::uint32_t TierLeader::capacity(Tier tier) const { return impl_->capacity.at(static_cast<std::size_t>(tier)); }

bool TierLeader::usable() const { return impl_->usable; }
blockmgr::PeerPort* TierLeader::peers() { return impl_->info().address.empty() ? nullptr : impl_.get(); }

std::vector<SavedBlock> TierLeader::saved() {
  return impl_->ask(Command::Kind::list_saved, "list the blocks on disk").saved.value();
}

void TierLeader::clear() { impl_->ask(Command::Kind::clear, "clear the disk tier"); }

void TierLeader::copy(CopyOrder order, std::function<void(CopyResult)> done) {
  // A late rank may still write the blocks of a failed copy, so none of them may be filled anew.
  if (!usable()) return done(blockmgr::total_failure(order.blocks.size(), "a rank is slow or dead"));
  impl_->send({.order = std::move(order)},
              [done = std::move(done)](Impl::Outcome outcome) { done(std::move(outcome.result)); });
}

}  // namespace kvatlas
