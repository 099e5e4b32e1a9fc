#include "metrics.hpp"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>

namespace kvatlas::mock {

std::string format_metrics(std::deque<Rank>& ranks, const std::string& model) {
  using prometheus::MetricType;
  std::vector<prometheus::MetricFamily> families;
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const auto add = [&](const std::string& name, const char* help, auto value, const char* reason = nullptr) {
      auto family = std::ranges::find(families, name, &prometheus::MetricFamily::name);
      const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
      if (family == families.end()) family = families.insert(family, {name, help, type});
      prometheus::ClientMetric& metric = family->metric.emplace_back();
      metric.label = {{"engine", std::to_string(i)}, {"model_name", model}};
      if (reason != nullptr) metric.label.push_back({"finished_reason", reason});
      metric.counter.value = metric.gauge.value = static_cast<double>(value);
    };
    const RankStats stats = ranks[i].stats();
    const TierStats device = ranks[i].blocks().stats(Tier::device);
    add("vllm:num_requests_running", "Requests in the batch.", stats.running);
    add("vllm:num_requests_waiting", "Requests that wait to start.", stats.waiting);
    add("vllm:kv_cache_usage_perc", "The share of blocks in use, from 0 to 1.",
        1 - static_cast<double>(device.available) / static_cast<double>(device.capacity));
    add("vllm:prefix_cache_queries_total", "Prompt tokens looked up.", stats.prompt_tokens);
    add("vllm:prefix_cache_hits_total", "Prompt tokens found in the cache.", stats.cached_tokens);
    add("vllm:generation_tokens_total", "Tokens generated.", stats.generated_tokens);
    add("vllm:request_success_total", "Requests that have ended.", stats.finished, "length");
    add("vllm:request_success_total", "Requests that have ended.", stats.aborted, "abort");
    add("kvatlas_mock_lost_seconds_total", "Time by which the machine was too slow for the simulated pace.",
        to_seconds(stats.lost));
  }
  return prometheus::TextSerializer().Serialize(families) + ranks.front().blocks().metrics();
}

}  // namespace kvatlas::mock
