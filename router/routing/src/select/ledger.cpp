#include "ledger.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <unordered_set>

#include "policy.hpp"
#include "routing/select/traffic_trace.hpp"

namespace kvatlas::routing {
namespace {

constexpr std::size_t max_replicas = 1024;

}  // namespace

Ledger::Ledger(const SelectorOptions& options)
    : options_(options), random_(options.seed), history_(options.max_history_bytes) {}

Account& Ledger::account_of(const Candidate& candidate, Time now) {
  std::shared_ptr<Account>& account = accounts_[candidate.id];
  if (account) return *account;
  std::weak_ptr<PoolAccount>& known = pools_[{candidate.key->model, candidate.key->routing_group}];
  std::shared_ptr<PoolAccount> pool = known.lock();
  if (!pool) known = pool = std::make_shared<PoolAccount>(PoolAccount{.salt = random_()});
  account = std::make_shared<Account>(
      Account{.id = candidate.id, .key = *candidate.key, .pool = pool, .replicas = replica_load(candidate.id)});
  if (pool->at_work()) account->joined = now;
  return *account;
}

std::optional<Decision> Ledger::choose(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                       const SelectOptions& options) {
  if (std::ranges::none_of(candidates, &Candidate::eligible)) return std::nullopt;
  ++decisions_;
  survey_.standings.clear();
  survey_.eligible.clear();
  surveyed_.clear();
  for (const Candidate& candidate : candidates) {
    Account& account = account_of(candidate, now);
    account.decision = decisions_;
    account.position = surveyed_.size();
    if (candidate.eligible) {
      survey_.eligible.push_back(account.position);
    } else if (account.joined && account.written_tokens == 0) {
      // Its warm-up starts when it is ready for requests.
      account.joined = now;
    }
    surveyed_.push_back(&account);
    survey_.standings.push_back({&candidate, &account, account.own + account.replicas, candidate.device_tokens,
                                 candidate.host_tokens, candidate.disk_tokens});
  }
  observe_vitals(candidates, surveyed_, now);
  survey_.prompt = &prompt;
  survey_.pool = surveyed_.front()->pool.get();
  survey_.now = now;
  history_.find(prompt, *survey_.pool, survey_.path);
  survey_.add_history(decisions_, options_);

  Decision decision = decide(options_.policy, survey_, random_, options.explain);
  scoreboard_.decided(decisions_, survey_, decision, options.request_id);
  return decision;
}

std::uint64_t Ledger::book(const Decision& decision, std::vector<std::uint64_t> trace_hashes) {
  const std::shared_ptr<Account>& account = accounts_.at(surveyed_[decision.candidate]->id);
  const MissEvidence evidence(survey_, decision);
  observe_dispatch(surveyed_, *account, decision, survey_.now);
  ++account->own.requests;
  account->own.prefill_tokens += decision.effective_prefill_tokens;
  tickets_.emplace(decisions_, Ticket{.account = account,
                                      .last_node = history_.begin(*survey_.prompt, survey_.path, account),
                                      .evidence = evidence,
                                      .started = survey_.now,
                                      .prefill_tokens = decision.effective_prefill_tokens,
                                      .prompt_tokens = decision.prompt_tokens,
                                      .trace_hashes = std::move(trace_hashes)});
  return decisions_;
}

void Ledger::prefill_complete(std::uint64_t number, Time now) {
  Ticket& ticket = tickets_.at(number);
  if (ticket.first_token) return;
  ticket.first_token = now;
  ticket.account->own.prefill_tokens -= ticket.prefill_tokens;
  history_.end_prefill(ticket.last_node, *ticket.account, now);
  observe_first_token(*ticket.account, ticket.prefill_tokens, ticket.started, now);
}

void Ledger::end(std::uint64_t number, Ending ending, std::optional<Time> now, const Usage& usage) {
  const auto entry = tickets_.extract(number);
  Ticket& ticket = entry.mapped();
  Account& account = *ticket.account;
  const std::optional<Time> served =
      ending == Ending::cancelled ? std::nullopt : std::optional(now.value_or(survey_.now));
  if (!ticket.first_token) {
    account.own.prefill_tokens -= ticket.prefill_tokens;
    history_.end_prefill(ticket.last_node, account, served);
  } else if (ending == Ending::finished) {
    account.pool->decode_s.add(std::chrono::duration<double>(*served - *ticket.first_token).count());
  }
  history_.end(ticket.last_node, account, served);
  --account.own.requests;
  if (ending == Ending::cancelled) return;

  scoreboard_.count(account, ticket.evidence.settle(usage));
  if (usage.cached_tokens) scoreboard_.reported(number, *usage.cached_tokens);
  if (!ticket.trace_hashes.empty()) {
    options_.trace->add(ticket.started, ticket.prompt_tokens, usage.output_tokens.value_or(1),
                        std::move(ticket.trace_hashes));
  }
}

void Ledger::check_new_id(std::string_view id) const {
  if (kept_by_id_.contains(id)) {
    throw DuplicateReservation(fmt::format("the reservation \"{}\" exists; free it or choose another id", id));
  }
  if (kept_.size() >= options_.max_reservations) {
    throw TooManyReservations(
        fmt::format("{} reservations are held, which is the limit; free each when its request ends", kept_.size()));
  }
}

void Ledger::keep(std::string_view id, std::uint64_t ticket, Time now) {
  const auto kept = kept_.insert(kept_.end(), {std::string(id), ticket, now + options_.reservation_ttl});
  kept_by_id_.emplace(kept->id, kept);
}

std::optional<std::uint64_t> Ledger::renew(std::string_view id, Time now) {
  const auto found = kept_by_id_.find(id);
  if (found == kept_by_id_.end()) return std::nullopt;
  found->second->deadline = now + options_.reservation_ttl;
  kept_.splice(kept_.end(), kept_, found->second);
  return found->second->ticket;
}

std::optional<std::uint64_t> Ledger::release(std::string_view id) {
  const auto entry = kept_by_id_.extract(id);
  if (!entry) return std::nullopt;
  const std::uint64_t ticket = entry.mapped()->ticket;
  kept_.erase(entry.mapped());
  return ticket;
}

void Ledger::expire(Time now) {
  while (!kept_.empty() && kept_.front().deadline <= now) {
    const Time last_heard = kept_.front().deadline - options_.reservation_ttl;
    end(*release(kept_.front().id), Ending::given_up, last_heard, {});
    ++expired_;
  }
  std::erase_if(reports_, [&](const auto& entry) {
    const bool old = now - entry.second.time >= options_.replica_ttl;
    if (old) count_report(entry.second, false);
    return old;
  });
}

void Ledger::keep_only(std::span<const SourceId> sources) {
  const std::unordered_set<SourceId> staying(sources.begin(), sources.end());
  std::erase_if(accounts_, [&](const auto& entry) { return entry.second->gone = !staying.contains(entry.first); });
  std::erase_if(pools_, [](const auto& entry) { return entry.second.expired(); });
}

void Ledger::set_replica_loads(std::string_view replica, std::span<const SourceLoad> loads, Time now) {
  auto found = reports_.find(replica);
  if (found == reports_.end()) {
    if (reports_.size() >= max_replicas) return;
    found = reports_.emplace(replica, Report{}).first;
  }
  count_report(found->second, false);
  found->second = {now, {loads.begin(), loads.end()}};
  count_report(found->second, true);
}

void Ledger::count_report(const Report& report, bool add) {
  const auto change = [add](std::uint64_t& sum, std::uint64_t part) { sum = add ? sum + part : sum - part; };
  for (const auto& [source, load] : report.loads) {
    Load& sum = replica_loads_[source];
    change(sum.requests, load.requests);
    change(sum.prefill_tokens, load.prefill_tokens);
    change(sum.decode_blocks, load.decode_blocks);
    if (const auto account = accounts_.find(source); account != accounts_.end()) account->second->replicas = sum;
    if (sum == Load{}) replica_loads_.erase(source);
  }
}

Load Ledger::own_load(SourceId source) const {
  const auto found = accounts_.find(source);
  return found == accounts_.end() ? Load{} : found->second->own;
}

Load Ledger::replica_load(SourceId source) const {
  const auto found = replica_loads_.find(source);
  return found == replica_loads_.end() ? Load{} : found->second;
}

std::vector<SourceLoad> Ledger::own_loads() const {
  std::vector<SourceLoad> loads;
  for (const auto& [source, account] : accounts_) {
    if (account->own.requests > 0) loads.push_back({source, account->own});
  }
  return loads;
}

SelectorStatistics Ledger::statistics() const {
  SelectorStatistics statistics{.total = scoreboard_.total(),
                                .models = scoreboard_.models(),
                                .reservations = tickets_.size(),
                                .expired_reservations = expired_,
                                .history_bytes = history_.size_bytes()};
  for (const auto& [source, account] : accounts_)
    statistics.sources.push_back({source, account->key, account->traffic});
  return statistics;
}

}  // namespace kvatlas::routing
