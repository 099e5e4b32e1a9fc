// The default policy. It prices a choice by the delay that it causes, to this request and to all others, in units of
// the time to prefill one token. Its constants are ratios: every scale comes from the traffic.
#include <algorithm>

#include "policy.hpp"
#include "prefix_prices.hpp"

namespace kvatlas::routing {
namespace {

/// What loading a token from a lower tier costs, as a share of computing it again, at a source that announces no rates.
constexpr double usual_host_cost = 0.1;
constexpr double usual_disk_cost = 0.4;
/// The same for a token that a decode worker gets from its prefill worker.
constexpr double transfer_cost = 0.1;
/// A fetch leaves a second copy. Where all prefill is for evicted conversations, each of its tokens costs this much.
constexpr double copy_price = 4;
/// Each request in a batch slows the others by about one part in this many.
constexpr double batch_parts = 32;
/// In an idle pool, a token written into a far busier cache than the others costs this much.
constexpr double eviction_price = 4;
/// Caches that are this close in age count as equal, so that replicas do not all pick the oldest.
constexpr double churn_jitter = 0.3;

/// A newcomer gets at most this multiple of the mean load, for at most this long.
constexpr double newcomer_limit = 1.5;
constexpr Duration warm_up = std::chrono::minutes(5);
/// Above any other cost, yet small enough for the others to decide if every source is barred.
constexpr double barred = 1e12;

/// Over the eligible candidates.
struct Overview {
  double sources = 0;
  double mean_requests = 0;
  double mean_churn = 0;
  std::uint32_t best_tokens = 0;
  Duration oldest_cache{};
};

Duration age_of_cache(const SourceStats& source, Time now) {
  return source.joined ? now - *source.joined : Duration::max();
}

bool can_fetch(const CandidateState& at) { return at.fetch && !at.fetch->is_trial; }

Overview overview_of(const DecisionInput& input) {
  Overview all;
  for (const std::size_t position : input.eligible) {
    const CandidateState& at = input.candidates[position];
    all.sources += at.match->weight;
    all.mean_requests += at.match->weight * static_cast<double>(at.load.requests);
    all.mean_churn += at.match->weight * at.source->churn();
    all.best_tokens = std::max(all.best_tokens, can_fetch(at) ? at.fetch->hit : input.hit(at));
    all.oldest_cache = std::max(all.oldest_cache, age_of_cache(*at.source, input.now));
  }
  all.mean_requests /= all.sources;
  all.mean_churn /= all.sources;
  return all;
}

/// What one more request in a batch costs over a whole reply. It is bounded by the size of the prompts, so that odd
/// timings can make neither load nor prefixes count for nothing.
double price_of_company(const DecisionInput& input, const Overview& all) {
  const PoolStats& pool = *input.pool;
  const double prompt = std::max(pool.prompt_tokens.empty() ? input.prompt->length : pool.prompt_tokens.value(), 1.0);
  const double rate = pool.prefill_rate();
  if (rate == 0 || pool.decode_s.empty()) return prompt / 4;
  return std::clamp(rate * pool.decode_s.value() / (all.mean_requests + batch_parts), prompt / 64, prompt);
}

/// What loading a token at this rate costs. It is never more than computing the token, which a worker can do instead.
double load_cost(const SourceStats& source, double load_rate, double usual_cost) {
  return load_rate > 0 && source.prefill_rate() > 0 ? std::min(source.prefill_rate() / load_rate, 1.0) : usual_cost;
}

/// The time that the fetch takes beyond the request's wait, the load from the host tier, which holds up the worker's
/// other requests too, and the conversations that the second copy pushes out.
double price_of_fetch(const DecisionInput& input, const CandidateState& at, double wait, double host_cost) {
  const double load = host_cost * static_cast<double>(1 + at.load.requests);
  const double space = copy_price * input.pool->throughput.recomputed_share();
  return std::max(at.fetch->cost - wait, 0.0) + (load + space) * at.fetch->tokens;
}

bool is_flooded_newcomer(const DecisionInput& input, const Overview& all, const CandidateState& at) {
  const SourceStats& source = *at.source;
  // Where all caches are about as young, as after a reset of the fleet, none draws more than its share.
  if (age_of_cache(source, input.now) >= std::min(warm_up, all.oldest_cache / 2)) return false;
  const auto requests = static_cast<double>(at.load.requests);
  if (requests > 0 && requests + 1 > newcomer_limit * (all.mean_requests + 1 / all.sources)) return true;
  return source.request_share > newcomer_limit && input.hit(at) < input.prompt->length / 2;
}

}  // namespace

void add_default_costs(const DecisionInput& input, CostTable& costs) {
  const Overview all = overview_of(input);
  const PrefixPrices prices(input, all.best_tokens, all.mean_requests);
  const double best_price = prices.up_to(all.best_tokens);
  const double fresh_tokens = input.prompt->length - all.best_tokens;
  const double company = price_of_company(input, all);
  // In an idle pool, neither cache space nor a faster source may part a conversation from its own prefix.
  const std::uint32_t own_tokens = all.best_tokens - prices.shared_tokens();
  const double most_pull = own_tokens > 0 ? own_tokens : barred;
  // Cache space matters less as load takes over.
  const double busyness = 1 + all.mean_requests;
  const double space = std::min(eviction_price * std::max(fresh_tokens, 1.0) / (busyness * busyness), most_pull);

  for (const std::size_t position : input.eligible) {
    const CandidateState& at = input.candidates[position];
    const double slowness = at.source->slowness();
    const auto requests = static_cast<double>(at.load.requests);
    const double device = prices.up_to(input.hit(at, at.device_tokens));
    const double host = prices.up_to(input.hit(at, at.host_tokens));
    const double disk = prices.up_to(input.hit(at));
    const double churn = at.source->churn() * (1 + churn_jitter * costs.draw());

    const double wait = slowness * at.source->backlog_tokens(input.now);
    const double batch = slowness * requests * (company + fresh_tokens / batch_parts);
    const double pace = std::clamp((slowness - 1) * (fresh_tokens + company), -most_pull, most_pull);
    const Rates& rates = at.match->vitals.rates;
    const double host_cost = load_cost(*at.source, rates.host_tokens_per_s, usual_host_cost);
    const double lower_tiers =
        host_cost * (host - device) + load_cost(*at.source, rates.disk_tokens_per_s, usual_disk_cost) * (disk - host);
    const double fetched = can_fetch(at) ? prices.up_to(at.fetch->hit) - disk : 0;
    const double fetch = can_fetch(at) ? std::min(price_of_fetch(input, at, wait, host_cost), fetched) : 0;
    const double recompute =
        at.match->only_decodes ? transfer_cost * (all.best_tokens - input.hit(at)) : best_price - disk - fetched;
    const double eviction = churn > 0 ? space * churn / (churn + all.mean_churn) : 0;
    const double warming = is_flooded_newcomer(input, all, at) ? barred : 0;
    costs.add(position, wait + batch + pace + recompute + fetch + lower_tiers + eviction + warming,
              {{"wait", wait},
               {"batch", batch},
               {"pace", pace},
               {"recompute", recompute},
               {"fetch", fetch},
               {"lower_tiers", lower_tiers},
               {"eviction", eviction},
               {"warming", warming}});
  }
}

}  // namespace kvatlas::routing
