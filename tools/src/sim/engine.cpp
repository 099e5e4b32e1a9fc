#include "engine.hpp"

#include <algorithm>
#include <utility>

namespace kvatlas::sim {
namespace {

BlockManagerOptions worker_options(const Settings& settings, EventSink& events) {
  BlockManagerOptions options = bookkeeping_options(settings.block_size, settings.cache_tokens, &events);
  options.simulated_host_blocks = static_cast<std::uint32_t>(settings.host_cache_tokens / settings.block_size);
  return options;
}

}  // namespace

BlockManagerOptions bookkeeping_options(std::uint32_t block_size, std::uint64_t cache_tokens, EventSink* events) {
  return {.block_size = block_size,
          .device_blocks = static_cast<std::uint32_t>(cache_tokens / block_size),
          .events = events,
          .publisher = PublisherOptions{}};
}

std::size_t serve_at_once(BlockManager& cache, std::span<const LocalHash> hashes, std::size_t prompt_tokens) {
  Slot slot = cache.open(hashes, prompt_tokens);
  slot.match();
  const std::size_t hit = slot.wait().tokens;
  const std::size_t tokens = std::max(prompt_tokens, hashes.size() * cache.block_size());
  const std::size_t kept = std::min<std::size_t>(tokens, cache.stats(Tier::device).capacity * cache.block_size());
  if (slot.allocate(kept)) slot.commit(kept);
  return hit;
}

Engine::Engine(const Settings& settings, std::size_t worker, Listener& listener)
    : settings_(settings),
      worker_(worker),
      listener_(listener),
      blocks_(worker_options(settings, events_)),
      capacity_tokens_(settings.cache_tokens - settings.cache_tokens % settings.block_size) {}

void Engine::submit(Work work, Time now) {
  auto place = waiting_.end();
  while (place != waiting_.begin() && std::prev(place)->sent > work.sent && !std::prev(place)->slot) --place;
  waiting_.insert(place, {std::move(work)});
  if (run_steps_ == 0) {
    start_step(now);
  } else {
    run_steps_ = std::min(run_steps_, (now - run_start_) / step_time_ + 1);
  }
}

std::optional<Time> Engine::due() const {
  return run_steps_ ? std::optional(run_start_ + run_steps_ * step_time_) : std::nullopt;
}

void Engine::advance() {
  const Time now = *due();
  steps_done_ += std::exchange(run_steps_, 0);
  if (!events_.empty()) listener_.announced(worker_, std::exchange(events_, {}));
  for (Job& job : prefilled_) {
    listener_.first_token(job.id);
    const std::uint64_t last_step = steps_done_ + std::max(job.output_tokens, 1U) - 1;
    decoding_.emplace(last_step, std::move(job));
  }
  prefilled_.clear();
  while (!decoding_.empty() && decoding_.begin()->first <= steps_done_) {
    Job& job = decoding_.begin()->second;
    if (const std::size_t known = job.hashes.size() * settings_.block_size; known > job.input_tokens) {
      job.slot->commit(std::min(known, capacity_tokens_));
      if (!events_.empty()) listener_.announced(worker_, std::exchange(events_, {}));
    }
    listener_.finished(job.id, job.cached_tokens);
    decoding_.erase(decoding_.begin());
  }
  if (!waiting_.empty() || !decoding_.empty()) start_step(now);
}

Gauges Engine::gauges() const {
  // Only the first in line can be in the middle of its prefill.
  const std::size_t prefilling = !waiting_.empty() && waiting_.front().slot ? 1 : 0;
  const TierStats device = blocks_.stats(Tier::device);
  return {.waiting = waiting_.size() - prefilling,
          .running = prefilling + prefilled_.size() + decoding_.size(),
          .used_blocks = device.capacity - device.available};
}

std::size_t Engine::cached_blocks(std::span<const LocalHash> chain) const {
  return blocks_.lookup(chain).tokens / settings_.block_size;
}

void Engine::receive(std::span<const LocalHash> chain) {
  std::vector<Block> held = blocks_.match(chain, Tier::host);
  auto room = blocks_.allocate(Tier::host, chain.size() - held.size());
  for (std::size_t i = 0; room && i < room->size(); ++i) {
    held.push_back(
        blocks_.register_block(std::move((*room)[i]), held.empty() ? nullptr : &held.back(), chain[held.size()]));
  }
  if (!events_.empty()) listener_.announced(worker_, std::exchange(events_, {}));
}

void Engine::start_step(Time now) {
  std::uint32_t prefill_tokens = 0;
  std::size_t loaded_tokens = 0;
  while (!waiting_.empty() && prefill_tokens < settings_.step_prefill_tokens) {
    Job& job = waiting_.front();
    if (!job.slot) {
      const std::optional<std::size_t> loaded = admit(job);
      if (!loaded) break;
      loaded_tokens += *loaded;
    }
    const std::uint32_t length = job.input_tokens;
    const std::uint32_t chunk = std::min(length - job.computed_tokens, settings_.step_prefill_tokens - prefill_tokens);
    prefill_tokens += chunk;
    job.computed_tokens += chunk;
    // As in vLLM, a request later in the same step can already use these blocks.
    job.slot->commit(std::min<std::size_t>(job.computed_tokens, capacity_tokens_));
    if (job.computed_tokens < length) break;
    prefilled_.push_back(std::move(job));
    waiting_.pop_front();
  }

  const double seconds = (settings_.step_ms + settings_.decode_ms * static_cast<double>(decoding_.size())) / 1000 +
                         prefill_tokens / settings_.prefill_rate +
                         static_cast<double>(loaded_tokens) / settings_.host_load_rate;
  const double speed = settings_.worker_speeds[worker_ % settings_.worker_speeds.size()];
  step_time_ = std::max(std::chrono::round<Duration>(std::chrono::duration<double>(seconds / speed)), Duration(1));
  run_start_ = now;
  run_steps_ = prefill_tokens > 0 ? 1 : static_cast<std::int64_t>(decoding_.begin()->first - steps_done_);
}

std::optional<std::size_t> Engine::admit(Job& job) {
  Slot slot = blocks_.open(job.hashes, job.input_tokens);
  slot.match();
  const auto hit = slot.wait();
  // A request that is larger than the cache runs alone, and only its start is cached.
  const std::size_t room = std::size_t{job.input_tokens} + job.output_tokens;
  if (!slot.allocate(std::min(room, capacity_tokens_))) return std::nullopt;
  job.slot = std::move(slot);
  job.cached_tokens = job.computed_tokens = static_cast<std::uint32_t>(hit.tokens);
  return hit.host_blocks * settings_.block_size;
}

}  // namespace kvatlas::sim
