#include "prefix_prices.hpp"

#include <cmath>

namespace kvatlas::routing {
namespace {

constexpr double private_forks = History::Node::private_forks;
/// A copy with this many uses has cost 3% of its tokens in misses.
constexpr double uses_that_pay = 32;
/// Up to this many requests that run at once on one prefix are a burst; twice as many while nobody has computed it.
constexpr double burst_forks = 16;
/// The demand for copies is full once a prefix takes half of its holders' fair share.
constexpr double full_demand_share = 0.5;

}  // namespace

PrefixPrices::PrefixPrices(const DecisionInput& input, std::uint32_t best_tokens, double mean_requests)
    : input_(input), best_tokens_(best_tokens), mean_requests_(mean_requests), full_price_(2 * (mean_requests + 2)) {
  // A prefix is at least as widely shared as any longer one, so go from the longest.
  double most_forks = private_forks;
  for (auto step = input.path.rbegin(); step != input.path.rend() && best_tokens > 0; ++step) {
    const double forks = step->node->recent_forks(*input.pool);
    if (forks <= most_forks) continue;
    most_forks = forks;
    const std::uint32_t end = std::min(input.tokens_of(*step), best_tokens);
    stretches_.push_back({end, shared_price(*step->node, forks, end)});
  }
  std::ranges::reverse(stretches_);
}

double PrefixPrices::shared_price(const History::Node& node, double forks, std::uint32_t end) const {
  double sources = 0;
  double copies = 0;
  bool computed = node.served;
  for (const std::size_t position : input_.eligible) {
    const CandidateState& at = input_.candidates[position];
    sources += at.match->weight;
    copies += at.disk_tokens >= end ? at.match->weight : 0;
    computed |= at.match->disk_tokens >= end;
  }
  const double uses_per_copy = (forks - private_forks) / copies;
  const double sharers_per_copy = std::max(node.active / copies - 1, 0.0);
  const double share_of_traffic = uses_per_copy / (input_.pool->recent_requests / sources + 1);
  const double share_of_load = sharers_per_copy / (mean_requests_ + 1);
  const double demand = std::min(std::max(share_of_traffic, share_of_load) / full_demand_share, 1.0);

  if (node.active > 0 && forks < (computed ? burst_forks : 2 * burst_forks)) {
    // A burst may be over before a copy has paid. It parts only as far as its requests bring work of their own.
    const double own_tokens = input_.prompt->length - best_tokens_;
    return std::lerp(full_price_, 1.0, demand * std::min(2 * own_tokens / end, 1.0));
  }
  const double payback = uses_per_copy / uses_that_pay + demand * sharers_per_copy;
  return std::lerp(full_price_, 1.0, demand) / (1 + payback * payback);
}

double PrefixPrices::up_to(std::uint32_t tokens) const {
  double price = 0;
  std::uint32_t start = 0;
  for (const Stretch& stretch : stretches_) {
    const std::uint32_t end = std::min(stretch.end, tokens);
    price += (end - start) * stretch.price;
    start = end;
  }
  return price + (tokens - start) * full_price_;
}

}  // namespace kvatlas::routing
