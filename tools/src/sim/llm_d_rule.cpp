// The scheduling profile that llm-d's router has by default in its Helm chart. It adds up three scores from 0 to 1: the
// share of the prompt that a worker has been sent, the shortness of its queue, and the free part of its cache.

#include <algorithm>

#include "peer_rule.hpp"

namespace kvatlas::sim {
namespace {

constexpr Duration poll_interval = std::chrono::milliseconds(50);
constexpr std::uint32_t matched_tokens = 131072;
constexpr double prefix_weight = 3;
constexpr double queue_weight = 2;
constexpr double cache_weight = 2;

double share(std::size_t part, std::size_t whole) {
  return whole > 0 ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

class LlmDRule final : public PeerRule {
 public:
  LlmDRule(const Settings& settings, std::uint64_t remembered_tokens)
      : PeerRule(settings, {poll_interval, remembered_tokens, matched_tokens}) {}

 private:
  std::vector<double> score(std::span<const Worker> workers, std::size_t prompt_blocks) const override {
    const auto [idlest, busiest] =
        std::ranges::minmax(workers, {}, [](const Worker& worker) { return worker.gauges.waiting; });
    const std::size_t shortest = idlest.gauges.waiting;
    std::vector<double> scores;
    for (const Worker& worker : workers) {
      const double queue = share(worker.gauges.waiting - shortest, busiest.gauges.waiting - shortest);
      scores.push_back(prefix_weight * share(worker.matched_blocks, prompt_blocks) + queue_weight * (1 - queue) +
                       cache_weight * (1 - worker.cache_usage));
    }
    return scores;
  }
};

}  // namespace

std::unique_ptr<PeerRule> make_llm_d_rule(const Settings& settings, std::uint64_t run_tokens) {
  return std::make_unique<LlmDRule>(settings, std::min(settings.largest_tier_tokens(), run_tokens));
}

}  // namespace kvatlas::sim
