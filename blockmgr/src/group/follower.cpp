#include "follower.hpp"

#include "base/decode_error.hpp"
#include "base/log.hpp"

namespace kvatlas::blockmgr {
namespace {

WorkerTime now() { return Clock::now().time_since_epoch(); }

}  // namespace

Follower::Follower(Shard& shard, const TierWorkerOptions& options)
    : shard_(shard),
      identity_{.group = options.group,
                .rank = options.rank,
                .ranks = options.ranks,
                .capacity = {shard.capacity(Tier::device), shard.capacity(Tier::host), shard.capacity(Tier::disk)},
                .peer = shard.peers() != nullptr ? shard.peers()->info() : PeerInfo{}},
      link_(Link::Role::worker, options.leader) {
  link_.start({.message = [this](const std::string&, std::string_view message) { handle(message); },
               .tick =
                   [this] {
                     const std::scoped_lock lock(mutex_);
                     report();
                   }});
  if (shard_.peers() != nullptr) shard_.peers()->lend_through(std::bind_front(&Follower::borrow, this));
}

Follower::~Follower() {
  if (shard_.peers() != nullptr) shard_.peers()->lend_through(nullptr);
  link_.stop();
  cancel_copies();
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return copies_.empty(); });
}

void Follower::handle(std::string_view message) {
  Command command;
  try {
    command = decode_command(message);
  } catch (const DecodeError& error) {
    return complain(error.what());
  }
  if (command.kind == Command::Kind::refusal) return complain(command.text);
  if (command.kind == Command::Kind::copy) return start_copy(std::move(command));
  if (command.kind == Command::Kind::loan) return take_loan(std::move(command));
  CopyResult result;
  std::vector<SavedBlock> saved;
  try {
    if (command.kind == Command::Kind::clear) shard_.clear();
    if (command.kind == Command::Kind::list_saved) saved = shard_.saved();
  } catch (const std::exception& error) {
    result.error = error.what();
  }
  const std::scoped_lock lock(mutex_);
  report(command.id, std::move(result), std::move(saved));
}

void Follower::start_copy(Command command) {
  std::unique_lock lock(mutex_);
  // The leader may have given these blocks to others by now.
  if (now() > command.expiry) {
    return report(command.id, total_failure(command.order.blocks.size(), "the order arrived after its deadline"));
  }
  const auto running = std::make_shared<Running>();
  const auto entry = copies_.emplace(command.id, running);
  lock.unlock();
  const auto done = [this, entry](CopyResult result) {
    const std::scoped_lock ending(mutex_);
    const std::uint64_t id = entry->first;
    copies_.erase(entry);
    report(id, std::move(result));
    changed_.notify_all();
  };
  auto transfer = shard_.copy(std::move(command.order), done, Time(command.expiry));
  lock.lock();
  running->transfer = std::move(transfer);
}

void Follower::cancel_copies() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, running] : copies_) {
    if (running->transfer) running->transfer->cancel();
  }
}

Loan Follower::borrow(std::span<const SequenceHash> hashes) {
  if (hashes.empty()) return {};
  std::unique_lock lock(mutex_);
  const auto entry = loans_.try_emplace(++last_loan_).first;
  Report asking = state();
  asking.wanted.assign(hashes.begin(), hashes.end());
  link_.send({}, encode(asking));
  changed_.wait_for(lock, peer::stall_limit / 2, [&] { return entry->second.has_value(); });
  Loan loan = entry->second.value_or(Loan{.busy = true});
  lock.unlock();

  loan.pins = std::shared_ptr<void>(nullptr, [this, entry](void*) {
    const std::scoped_lock ending(mutex_);
    loans_.erase(entry);
    report();
  });
  return loan;
}

void Follower::take_loan(Command command) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = loans_.find(command.id); found != loans_.end()) found->second = std::move(command.loan);
  changed_.notify_all();
}

Report Follower::state() const {
  Report report = identity_;
  report.now = now();
  report.oldest_copy = copies_.empty() ? 0 : copies_.begin()->first;
  for (const auto& [number, loan] : loans_) report.loans.push_back(number);
  return report;
}

void Follower::report(std::uint64_t answers, CopyResult result, std::vector<SavedBlock> saved) {
  Report report = state();
  report.answers = answers;
  report.result = std::move(result);
  report.saved = std::move(saved);
  link_.send({}, encode(report));
}

void Follower::complain(const std::string& problem) {
  if (problem == last_complaint_) return;
  last_complaint_ = problem;
  log::error("rank {} cannot work for its leader: {}", identity_.rank, problem);
}

}  // namespace kvatlas::blockmgr
