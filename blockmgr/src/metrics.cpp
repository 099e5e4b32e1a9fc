#include "cache.hpp"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

namespace kvatlas {
namespace {

using prometheus::MetricType;

struct TierMetric {
  const char* name;
  const char* help;
  MetricType type;
  std::uint64_t TierStats::* field;
};

constexpr std::array<TierMetric, 11> tier_metrics{{
    {"capacity_blocks", "Blocks that the tier can hold.", MetricType::Gauge, &TierStats::capacity},
    {"free_blocks", "Blocks that hold nothing.", MetricType::Gauge, &TierStats::free},
    {"cached_blocks", "Registered blocks, in use or not.", MetricType::Gauge, &TierStats::cached},
    {"available_blocks", "Blocks that are free or evictable.", MetricType::Gauge, &TierStats::available},
    {"stored_blocks_total", "Blocks that entered the tier.", MetricType::Counter, &TierStats::stored},
    {"evicted_blocks_total", "Blocks evicted to make room.", MetricType::Counter, &TierStats::evicted},
    {"hit_blocks_total", "Blocks that requests found in the tier.", MetricType::Counter, &TierStats::hits},
    {"offloaded_blocks_total", "Blocks copied in from a higher tier.", MetricType::Counter, &TierStats::offloaded},
    {"dropped_offloads_total", "Offloads into the tier that were given up.", MetricType::Counter,
     &TierStats::offloads_dropped},
    {"onboarded_blocks_total", "Blocks copied to the device.", MetricType::Counter, &TierStats::onboarded},
    {"failed_blocks_total", "Copies into or out of the tier that failed.", MetricType::Counter, &TierStats::failed},
}};

prometheus::ClientMetric sample(std::uint64_t value, std::vector<prometheus::ClientMetric::Label> labels = {}) {
  prometheus::ClientMetric metric;
  metric.label = std::move(labels);
  metric.counter.value = metric.gauge.value = static_cast<double>(value);
  return metric;
}

void add_peer_metrics(const PeerStats& stats, std::vector<prometheus::MetricFamily>& families) {
  const auto add = [&](const char* name, const char* help, std::vector<prometheus::ClientMetric> samples) {
    families.push_back({std::string("kvatlas_peer_") + name, help, MetricType::Counter, std::move(samples)});
  };
  std::vector<prometheus::ClientMetric> fetches;
  for (std::size_t i = 0; i < stats.fetches.size(); ++i) {
    fetches.push_back(sample(stats.fetches.at(i), {{"outcome", std::string(fetch_outcome_names.at(i))}}));
  }
  add("fetches_total", "Fetches from peers that have ended.", std::move(fetches));
  add("fetched_blocks_total", "Blocks that came from peers.", {sample(stats.fetched_blocks)});
  add("lent_blocks_total", "Blocks that were lent to peers.", {sample(stats.lent_blocks)});
  add("collisions_total", "Lookups that found a block with the right hash and the wrong seal.",
      {sample(stats.collisions)});
}

}  // namespace

std::string BlockManager::metrics() const {
  blockmgr::Lock lock(cache_->tiers.mutex);
  const std::uint64_t requested = cache_->tiers.requested_blocks;
  const bool usable = cache_->courier.usable();
  std::vector<std::pair<Tier, TierStats>> tiers;
  for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
    if (cache_->tiers.pool(tier).capacity() > 0) tiers.emplace_back(tier, cache_->tiers.stats(tier));
  }
  lock.unlock();

  std::vector<prometheus::MetricFamily> families{
      {"kvatlas_tier_requested_blocks_total",
       "Blocks that requests looked for.",
       MetricType::Counter,
       {sample(requested)}},
      {"kvatlas_tier_storage_up",
       "0 while a rank is dead or late, so that the lower tiers are not used.",
       MetricType::Gauge,
       {sample(usable ? 1 : 0)}},
  };
  for (const TierMetric& metric : tier_metrics) {
    families.push_back({std::string("kvatlas_tier_") + metric.name, metric.help, metric.type});
    for (const auto& [tier, stats] : tiers) {
      families.back().metric.push_back(sample(stats.*metric.field, {{"tier", blockmgr::tier_name(tier)}}));
    }
  }
  if (cache_->tiers.has_peers()) add_peer_metrics(peer_stats(), families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace kvatlas
