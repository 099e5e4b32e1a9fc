#include "routers.hpp"

#include <fmt/core.h>

namespace kvatlas::sim {

Routers::Routers(const Settings& settings, PolicyKind policy)
    : settings_(settings), selector_({.policy = policy, .seed = settings.seed}) {
  const SourceInfo info{
      .block_size = settings.block_size,
      .capacity_blocks = {settings.cache_tokens / settings.block_size,
                          settings.host_cache_tokens / settings.block_size},
      .rates = {static_cast<float>(settings.prefill_rate), static_cast<float>(settings.host_load_rate)}};
  for (std::size_t worker = 0; worker < settings.workers; ++worker) {
    const auto source = catalog_.open({.model = "m", .worker = fmt::format("{:06}", worker)}, FeedKind::log);
    source->set_info(info);
    source->update_status([](FeedStatus& status) { status.state = SyncState::exact; });
  }
  pool_ = catalog_.pool("m", "default");
}

void Routers::route(std::vector<LocalHash> hashes, std::uint32_t tokens, Time now, std::function<void(Routed)> send) {
  catch_up(now);
  const Prompt prompt = hash_prompt(*pool_, std::move(hashes), tokens);
  send(selector_.route(prompt, find_candidates(*pool_, prompt), now).value());
}

void Routers::announce(std::size_t worker, EventBatch events, Time now) {
  deliveries_.push_back({now + from_ms(settings_.event_delay_ms), worker, std::move(events)});
}

std::optional<Time> Routers::due() const { return std::nullopt; }

void Routers::advance(Time now) { catch_up(now); }

void Routers::catch_up(Time now) {
  for (; !deliveries_.empty() && deliveries_.front().time <= now; deliveries_.pop_front()) {
    pool_->sources()[deliveries_.front().worker]->apply(deliveries_.front().events);
  }
}

void Routers::add_figures(Outcome& outcome) const {
  const SelectorStatistics statistics = selector_.statistics();
  outcome.total = statistics.total;
  for (const SourceTraffic& source : statistics.sources) outcome.workers.push_back(source.traffic);
}

}  // namespace kvatlas::sim
