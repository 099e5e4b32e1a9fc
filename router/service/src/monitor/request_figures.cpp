#include "service/monitor/request_figures.hpp"

namespace kvatlas {

double LatencyKind::bound(std::size_t bucket) const {
  constexpr std::array<std::uint64_t, 5> tenths{10, 15, 25, 40, 60};
  std::uint64_t decade_us = least_us;
  for (; bucket >= tenths.size(); bucket -= tenths.size()) decade_us *= 10;
  return static_cast<double>(decade_us * tenths.at(bucket)) / 1e7;
}

std::optional<double> LatencyHistogram::quantile(const LatencyKind& kind, double share) const {
  if (count == 0) return std::nullopt;
  // The first bucket may be far wider than its samples, as when no prompt has needed tokenizing.
  if (buckets[0] == count) return sum_s / static_cast<double>(count);
  double rank = share * static_cast<double>(count);
  for (std::size_t bucket = 0; bucket < latency_bounds; ++bucket) {
    const auto inside = static_cast<double>(buckets.at(bucket));
    if (inside > 0 && rank <= inside) {
      const double lower = bucket == 0 ? 0 : kind.bound(bucket - 1);
      return lower + (kind.bound(bucket) - lower) * rank / inside;
    }
    rank -= inside;
  }
  return kind.bound(latency_bounds - 1);
}

RequestFigures& RequestFigures::operator+=(const RequestFigures& other) {
  finished += other.finished;
  failed += other.failed;
  for (std::size_t kind = 0; kind < latencies.size(); ++kind) {
    LatencyHistogram& sum = latencies.at(kind);
    const LatencyHistogram& part = other.latencies.at(kind);
    sum.count += part.count;
    sum.sum_s += part.sum_s;
    for (std::size_t bucket = 0; bucket < sum.buckets.size(); ++bucket)
      sum.buckets.at(bucket) += part.buckets.at(bucket);
  }
  return *this;
}

}  // namespace kvatlas
