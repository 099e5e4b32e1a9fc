// The `cache_aware` policy of SMG 1.13.0 with its default settings, in front of vLLM servers that it reaches over HTTP.
// It follows the longest match if that covers enough of the prompt and its holder is not much busier than the rest.
//
// SMG's overload protection, which is no part of the policy, is left out. It steers turns away from full caches, which
// costs SMG hits and throughput on agents' traffic.

#include <algorithm>
#include <cmath>
#include <limits>

#include "peer_rule.hpp"

namespace kvatlas::sim {
namespace {

constexpr Duration poll_interval = std::chrono::seconds(10);
/// SMG's tree holds 2^26 characters for all workers together.
constexpr std::uint64_t tree_tokens = (std::uint64_t{1} << 26) / 4;
constexpr double cache_threshold = 0.3;
constexpr double ruled_out = -std::numeric_limits<double>::infinity();

class SmgRule final : public PeerRule {
 public:
  SmgRule(const Settings& settings, std::uint64_t remembered_tokens)
      : PeerRule(settings, {poll_interval, remembered_tokens}) {}

 private:
  /// The number of requests above which a holder is passed over.
  static double spill_load(std::span<const Worker> workers) {
    double mean = 0;
    for (const Worker& worker : workers) mean += static_cast<double>(worker.in_flight);
    mean /= static_cast<double>(workers.size());
    return std::max(1.5 * mean, mean + std::clamp(std::ceil(2 * std::sqrt(mean)), 4.0, 64.0));
  }

  /// Over HTTP it knows no lengths, so it counts 1,024 tokens for a request, and 2,000 tokens a second.
  static double expected_wait_s(const Worker& worker) {
    const std::size_t reported = worker.gauges.waiting + worker.gauges.running + worker.sent_since_poll;
    const double usage = std::min(worker.cache_usage, 0.999);
    return static_cast<double>(std::max(reported, worker.in_flight)) * 1024 / 2000 + 0.15 * usage / (1 - usage);
  }

  std::vector<double> score(std::span<const Worker> workers, std::size_t prompt_blocks) const override {
    const std::size_t longest = std::ranges::max(workers, {}, &Worker::matched_blocks).matched_blocks;
    const bool is_hit = static_cast<double>(longest) > cache_threshold * static_cast<double>(prompt_blocks);
    const double most_load = spill_load(workers);
    const auto has_room = [&](const Worker& worker) { return static_cast<double>(worker.in_flight) <= most_load; };
    const auto is_home = [&](const Worker& worker) { return worker.matched_blocks == longest && has_room(worker); };
    const bool has_home = std::ranges::any_of(workers, is_home);

    std::vector<double> scores;
    for (const Worker& worker : workers) {
      const bool is_allowed = !is_hit || (has_home ? is_home(worker) : has_room(worker));
      scores.push_back(is_allowed ? -expected_wait_s(worker) : ruled_out);
    }
    return scores;
  }
};

}  // namespace

// Where its default tree would be smaller than the caches, it gets a larger one, as its operator would give it.
std::unique_ptr<PeerRule> make_smg_rule(const Settings& settings, std::uint64_t run_tokens) {
  const std::uint64_t share = std::max(tree_tokens / settings.workers, settings.largest_tier_tokens());
  return std::make_unique<SmgRule>(settings, std::min(share, run_tokens));
}

}  // namespace kvatlas::sim
