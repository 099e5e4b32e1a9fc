#include "source_stats.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace kvatlas::routing {
namespace {

/// Stands in for the size of a cache until the source reports one or evicts.
constexpr double assumed_capacity_tokens = 1 << 20;
/// How much timing it takes to believe a rate, and how much is remembered of each source.
constexpr double least_evidence_s = 2;
constexpr double evidence_memory_s = 60;
/// Timings differ this much between equal workers.
constexpr double timing_noise = 1.15;
constexpr double max_slowness = 8;
/// The share of requests is taken over this many for each source.
constexpr double share_rounds = 4;
/// Timings fade over this many requests for each source, so that one that is shunned for being slow is tried again.
constexpr double evidence_rounds = 64;

/// An index whose history is incomplete is believed after it has agreed this many times. A complete one is believed
/// until it has failed this many times more.
constexpr int full_agreement = 4;

double seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

double capacity_or_guess(const SourceStats& source) {
  const std::uint64_t capacity = source.capacity_tokens();
  return capacity ? static_cast<double>(capacity) : assumed_capacity_tokens;
}

double total_capacity(std::span<SourceStats* const> sources) {
  double total = 0;
  for (const SourceStats* source : sources) total += source->weight * capacity_or_guess(*source);
  return total;
}

/// The share of a sum that is kept when it fades at one decision. A member of a sample takes part in only one of
/// `weight` decisions, so it then fades for all of them.
class Fading {
 public:
  explicit Fading(double kept) : kept_(kept), last_kept_(kept) {}

  double of(const SourceStats& source) {
    if (std::exchange(last_weight_, source.weight) != source.weight) last_kept_ = std::pow(kept_, source.weight);
    return last_kept_;
  }

 private:
  double kept_;
  double last_weight_ = 1;
  double last_kept_;
};

void start_afresh(SourceStats& source, Time now) {
  source.emptied = now;
  if (source.pool->at_work()) source.joined = now;
  source.recently_sent_tokens = source.recently_announced_tokens = 0;
}

}  // namespace

double PoolStats::prefill_rate() const {
  return prefill.seconds >= least_evidence_s ? prefill.tokens / prefill.seconds : 0;
}

void PoolStats::bound_prefill_rate(double tokens, Duration took) {
  if (tokens < uncached_tokens.value() || took <= Duration::zero()) return;
  constexpr double kept = 0.995;
  fastest_prefill_rate = std::max(fastest_prefill_rate * kept, tokens / seconds(took));
}

std::uint64_t SourceStats::capacity_tokens() const {
  std::uint64_t blocks = std::ranges::max(vitals.capacity_blocks);
  // A cache that evicts is full. Only an index in sync knows all that it holds.
  if (blocks == 0 && vitals.removed_blocks > 0 && in_sync()) blocks = std::ranges::max(vitals.blocks);
  return std::max(blocks * vitals.block_size, reported_cache_tokens);
}

bool SourceStats::index_is_believed(Time served) const {
  if (in_sync()) return agreement >= 0;
  return vitals.state == SyncState::partial && !vitals.silent && agreement == full_agreement && reset < served;
}

void SourceStats::note_agreement(bool agreed) {
  agreement = std::clamp(agreement + (agreed ? 1 : -1), -full_agreement, full_agreement);
}

double SourceStats::churn() const {
  return std::max(recently_sent_tokens, recently_announced_tokens) / capacity_or_guess(*this);
}

double SourceStats::slowness() const {
  const double rate = pool->prefill_rate();
  if (rate == 0) return 1;
  const double ratio = (prefill.seconds + least_evidence_s) / (prefill.tokens / rate + least_evidence_s);
  const double beyond_noise = ratio / std::clamp(ratio, 1 / timing_noise, timing_noise);
  return std::clamp(beyond_noise, 1 / max_slowness, max_slowness);
}

double SourceStats::backlog_tokens(Time now) const {
  const auto sent = static_cast<double>(own.prefill_tokens);
  const double done = sent > 0 ? std::max(seconds(now - head_since), 0.0) * pool->prefill_rate() / slowness() : 0;
  // Work that is overdue has not gone away.
  constexpr double least_left = 0.1;
  return std::max(sent - done, sent * least_left) + static_cast<double>(replicas.prefill_tokens);
}

void observe_vitals(std::span<const Candidate> candidates, std::span<SourceStats* const> sources, Time now) {
  double added_tokens = 0;
  for (std::size_t position = 0; position < candidates.size(); ++position) {
    SourceStats& source = *sources[position];
    if (candidates[position].vitals.resets != source.vitals.resets) source.reset = now;
    const SourceVitals& vitals = source.vitals = candidates[position].vitals;
    source.role = candidates[position].role;
    source.reported_cache_tokens = candidates[position].reported_cache_tokens;
    if (vitals.removed_blocks > 0) {
      source.fullest_tokens = std::max(source.fullest_tokens, std::ranges::max(vitals.blocks) * vitals.block_size);
    }
    // An index that has lost events is empty too, but then the cache is not.
    if (const std::uint64_t after = candidates[position].emptied_after_blocks;
        after > source.emptied_after_blocks && source.in_sync()) {
      source.emptied_after_blocks = after;
      start_afresh(source, now);
    }
    const std::uint64_t announced = std::accumulate(vitals.blocks.begin(), vitals.blocks.end(), vitals.removed_blocks);
    if (announced > source.announced_blocks) {
      // A block is announced once in each tier.
      const auto tiers = std::ranges::count_if(vitals.blocks, [](std::uint64_t blocks) { return blocks > 0; });
      const double tokens = static_cast<double>(announced - source.announced_blocks) * vitals.block_size /
                            std::max(static_cast<double>(tiers), 1.0);
      const double counted = std::min(tokens, capacity_or_guess(source));
      source.recently_announced_tokens += counted;
      added_tokens += counted;
    }
    source.announced_blocks = announced;
  }
  if (added_tokens == 0) return;
  Fading fading(std::exp(-added_tokens / total_capacity(sources)));
  for (SourceStats* source : sources) source->recently_announced_tokens *= fading.of(*source);
}

void observe_dispatch(std::span<SourceStats* const> sources, SourceStats& winner, const Decision& decision, Time now) {
  const double uncached = decision.effective_prefill_tokens;
  const double turned = uncached / total_capacity(sources);
  const double kept = std::exp(-turned);
  double pool_size = 0;
  for (const SourceStats* source : sources) pool_size += source->weight;
  const double round = 1 / pool_size;
  Fading sent(kept);
  Fading share(1 - round / share_rounds);
  Fading evidence(1 - round / evidence_rounds);
  for (SourceStats* source : sources) {
    source->recently_sent_tokens *= sent.of(*source);
    source->request_share *= share.of(*source);
    source->prefill.fade(evidence.of(*source));
  }
  winner.recently_sent_tokens += uncached;
  winner.request_share += 1 / share_rounds;
  winner.written_tokens += decision.effective_prefill_tokens;
  if (winner.own.prefill_tokens == 0) winner.head_since = now;

  PoolStats& pool = *winner.pool;
  ++pool.routed_requests;
  pool.turnovers += turned;
  pool.recent_requests = pool.recent_requests * kept + 1;
  pool.prompt_tokens.add(decision.prompt_tokens);
  pool.uncached_tokens.add(uncached);
}

void time_prefill(SourceStats& source, std::uint32_t prefill_tokens, Time sent, Time now) {
  const double took_s = std::clamp(seconds(now - std::max(source.head_since, sent)), 0.0, evidence_memory_s);
  const auto take_in = [&](PrefillEvidence& evidence, double memory_s) {
    evidence.fade(std::exp(-took_s / memory_s));
    evidence.tokens += prefill_tokens;
    evidence.seconds += took_s;
  };
  constexpr double pool_memory_s = 10 * evidence_memory_s;
  take_in(source.prefill, evidence_memory_s);
  take_in(source.pool->prefill, pool_memory_s);
}

}  // namespace kvatlas::routing
