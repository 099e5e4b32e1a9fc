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
                .capacity = {shard.capacity(Tier::device), shard.capacity(Tier::host), shard.capacity(Tier::disk)}},
      link_(Link::Role::worker, options.leader) {
  link_.start({.message = [this](const std::string&, std::string_view message) { handle(message); },
               .tick =
                   [this] {
                     const std::scoped_lock lock(mutex_);
                     report();
                   }});
}

Follower::~Follower() {
  link_.stop();
  cancel_copies();
  std::unique_lock lock(mutex_);
  copy_ended_.wait(lock, [&] { return copies_.empty(); });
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
    copy_ended_.notify_all();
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

void Follower::report(std::uint64_t answers, CopyResult result, std::vector<SavedBlock> saved) {
  Report report = identity_;
  report.now = now();
  report.oldest_copy = copies_.empty() ? 0 : copies_.begin()->first;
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
