#include "peer_rule.hpp"

#include <algorithm>

namespace kvatlas::sim {

PeerRule::PeerRule(const Settings& settings, const Traits& traits)
    : traits_(traits),
      block_size_(settings.block_size),
      cache_blocks_(settings.cache_tokens / settings.block_size),
      workers_(settings.workers),
      random_(settings.seed) {
  for (std::size_t worker = 0; worker < settings.workers; ++worker) {
    memories_.emplace_back(bookkeeping_options(block_size_, traits.remembered_tokens, nullptr));
  }
}

void PeerRule::poll(const std::deque<Engine>& engines, Time now) {
  if (now < next_poll_) return;
  next_poll_ = now + traits_.poll_interval - now.time_since_epoch() % traits_.poll_interval;
  for (std::size_t index = 0; index < workers_.size(); ++index) {
    Worker& worker = workers_[index];
    worker.gauges = engines[index].gauges();
    worker.cache_usage = static_cast<double>(worker.gauges.used_blocks) / static_cast<double>(cache_blocks_);
    worker.sent_since_poll = 0;
  }
}

std::size_t PeerRule::route(std::span<const LocalHash> hashes, std::uint32_t tokens) {
  hashes = hashes.first(std::min(tokens, traits_.matched_tokens) / block_size_);
  for (std::size_t index = 0; index < workers_.size(); ++index) {
    workers_[index].matched_blocks = memories_[index].lookup(hashes).device_blocks;
  }
  const std::vector<double> scores = score(workers_, hashes.size());
  const double best = std::ranges::max(scores);
  std::vector<std::size_t> winners;
  for (std::size_t index = 0; index < scores.size(); ++index) {
    if (scores[index] == best) winners.push_back(index);
  }
  const std::size_t winner = winners[random_() % winners.size()];
  ++workers_[winner].in_flight;
  ++workers_[winner].sent_since_poll;
  if (!hashes.empty()) serve_at_once(memories_[winner], hashes, hashes.size() * block_size_);
  return winner;
}

}  // namespace kvatlas::sim
