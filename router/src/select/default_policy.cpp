// The default policy. It prices a choice by the delay that it causes, to this request and to all others, in units of
// the time to prefill one token.
#include <algorithm>
#include <cmath>

#include "router/src/select/policy.hpp"

namespace kvatlas::routing {
namespace {

/// What loading a token from a lower tier costs, as a share of computing it again.
constexpr double host_cost = 0.1;
constexpr double disk_cost = 0.4;
/// The batch size at which a decode step takes twice as long as for one request.
constexpr double doubling_batch = 16;
/// The price of computing a cached token again, in an idle pool and for each request that a source has on average.
constexpr double idle_recompute_price = 8;
constexpr double recompute_price_per_request = 4;
/// How much of a prefill's time each running request loses.
constexpr double prefill_interference = 0.25;
constexpr double eviction_price = 4;
constexpr double churn_jitter = 0.3;
/// Another copy of a prefix pays for itself over this many uses.
constexpr double uses_that_pay = 32;
constexpr double demand_weight = 3;

/// A newcomer gets at most this multiple of the mean load, for this long.
constexpr double newcomer_limit = 1.5;
constexpr Duration warm_up = std::chrono::minutes(5);

/// Means over the eligible candidates.
struct Fleet {
  double size = 0;
  double requests = 0;
  double churn = 0;
  double backlog = 0;
  /// The longest hit.
  std::uint32_t best_tokens = 0;
};

Fleet look_at_fleet(const Survey& survey) {
  Fleet fleet{.size = static_cast<double>(survey.eligible.size())};
  for (const std::size_t position : survey.eligible) {
    const Standing& at = survey.standings[position];
    fleet.requests += static_cast<double>(at.load.requests) / fleet.size;
    fleet.churn += at.account->churn() / fleet.size;
    fleet.best_tokens = std::max(fleet.best_tokens, survey.hit(at));
  }
  return fleet;
}

/// What it costs to compute again the prefix that another candidate holds.
class PrefixPrices {
 public:
  PrefixPrices(const Survey& survey, const Fleet& fleet)
      : full_(idle_recompute_price + recompute_price_per_request * fleet.requests) {
    // A prefix is at least as widely shared as any longer one, so go from the longest.
    double most_forks = 2;
    for (auto step = survey.path.rbegin(); step != survey.path.rend(); ++step) {
      const History::Node& node = *step->node;
      const double forks = node.recent_forks(*survey.pool);
      if (forks <= most_forks) continue;
      most_forks = forks;
      const std::uint32_t end = std::min(survey.tokens_of(*step), fleet.best_tokens);
      double holders = 0;
      bool computed = node.served;
      for (const std::size_t position : survey.eligible) {
        const Standing& at = survey.standings[position];
        holders += at.disk_tokens >= end;
        computed |= at.candidate->disk_tokens >= end;
      }
      if (!computed || end == 0) continue;
      const double uses_per_copy = (forks - 2) / holders;
      const double by_traffic = uses_per_copy * fleet.size / (survey.pool->recent_requests + fleet.size);
      const double by_load = node.active / holders / (fleet.requests + 1);
      const double demand = demand_weight * std::max(by_traffic, by_load);
      const double spread = uses_per_copy / uses_that_pay;
      stretches_.push_back({end, (1 + (full_ - 1) / (1 + demand * demand)) / (1 + spread * spread)});
    }
    std::ranges::reverse(stretches_);
  }

  /// Of the first `tokens` tokens.
  double up_to(std::uint32_t tokens) const {
    double price = 0;
    std::uint32_t start = 0;
    for (const Stretch& stretch : stretches_) {
      const std::uint32_t end = std::min(stretch.end, tokens);
      price += (end - start) * stretch.price;
      start = end;
    }
    return price + (tokens - start) * full_;
  }

 private:
  struct Stretch {
    std::uint32_t end;
    double price;
  };
  const double full_;
  std::vector<Stretch> stretches_;
};

/// What one more request in a batch costs over a whole reply.
double price_of_company(const Survey& survey, const Fleet& fleet) {
  const PoolAccount& pool = *survey.pool;
  const double prompt = std::max(pool.prompt_tokens.empty() ? survey.prompt->length : pool.prompt_tokens.value(), 1.0);
  const double rate = pool.prefill_rate();
  if (rate == 0 || pool.decode_s.empty()) return prompt / 4;
  const double measured = rate * pool.decode_s.value() / (fleet.requests + doubling_batch);
  return std::clamp(measured, prompt / 64, prompt * 2);
}

bool is_flooded_newcomer(const Survey& survey, const Fleet& fleet, const Standing& at) {
  const Account& account = *at.account;
  if (!account.joined || survey.now - *account.joined >= warm_up) return false;
  const auto requests = static_cast<double>(at.load.requests);
  if (requests > 0 && requests + 1 > newcomer_limit * (fleet.requests + 1 / fleet.size)) return true;
  return account.request_share > newcomer_limit && survey.hit(at) * 2 < survey.prompt->length;
}

}  // namespace

void add_default_costs(const Survey& survey, Ballot& ballot) {
  const Fleet fleet = look_at_fleet(survey);
  const PrefixPrices prices(survey, fleet);
  const double best_price = prices.up_to(fleet.best_tokens);
  const double company = price_of_company(survey, fleet);
  const double fresh = survey.prompt->length - fleet.best_tokens;
  const double space = eviction_price * std::max(fresh, 1.0) / std::pow(1 + fleet.requests, 2);
  constexpr double barred = 1e15;

  for (const std::size_t position : survey.eligible) {
    const Standing& at = survey.standings[position];
    const Account& account = *at.account;
    const double slowness = account.slowness();
    const auto requests = static_cast<double>(at.load.requests);

    const double device = prices.up_to(survey.hit(at, at.device_tokens));
    const double host = prices.up_to(survey.hit(at, at.host_tokens));
    const double disk = prices.up_to(survey.hit(at));
    const double churn = account.churn() * (1 + churn_jitter * ballot.draw());

    const double wait = slowness * account.backlog_tokens(survey.now);
    const double prefill = slowness * fresh * (1 + prefill_interference * requests);
    const double decode = slowness * company * (requests + 1);
    const double recompute = best_price - disk;
    const double load_tiers = host_cost * (host - device) + disk_cost * (disk - host);
    const double eviction = churn > 0 ? space * churn / (churn + fleet.churn) : 0;
    const double warming = is_flooded_newcomer(survey, fleet, at) ? barred : 0;
    ballot.add(position, wait + prefill + decode + recompute + load_tiers + eviction + warming,
               {{"wait", wait},
                {"prefill", prefill},
                {"decode", decode},
                {"recompute", recompute},
                {"lower_tiers", load_tiers},
                {"eviction", eviction},
                {"warming", warming}});
  }
}

}  // namespace kvatlas::routing
