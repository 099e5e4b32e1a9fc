#include "traffic_stats.hpp"

namespace kvatlas::routing {
namespace {

/// Further models count only in the total and by source.
constexpr std::size_t max_models = 4096;
constexpr std::size_t max_request_id_bytes = 128;
constexpr Duration sample_interval = std::chrono::seconds(5);
constexpr std::size_t max_samples = std::chrono::minutes(30) / sample_interval;

std::string_view shortened(std::string_view text) {
  if (text.size() <= max_request_id_bytes) return text;
  std::size_t end = max_request_id_bytes;
  const auto continues_character = [](char byte) { return (static_cast<unsigned char>(byte) & 0xc0) == 0x80; };
  while (end > 0 && continues_character(text[end])) --end;
  return text.substr(0, end);
}

}  // namespace

void TrafficStats::decided(std::uint64_t number, const DecisionInput& input, const Decision& decision,
                           std::string_view request_id) {
  const CandidateState& winner = input.candidates[decision.candidate];
  last_number_ = number;
  RecentDecision& recent = recent_[number % max_recent];
  recent.time = input.now;
  recent.request_id = shortened(request_id);
  recent.source = winner.source->key;
  recent.text_only = input.prompt->text_only;
  recent.decision = decision;
  recent.decision.costs.clear();
  recent.decision.runners_up.clear();
  recent.load = winner.load;
  recent.reported_cached_tokens.reset();
}

void TrafficStats::reported(std::uint64_t number, std::uint32_t cached_tokens) {
  if (last_number_ - number < max_recent) recent_[number % max_recent].reported_cached_tokens = cached_tokens;
}

void TrafficStats::count(SourceStats& source, const Traffic& traffic) {
  total_ += traffic;
  source.traffic += traffic;
  if (models_.size() < max_models || models_.contains(source.key.model)) models_[source.key.model] += traffic;
}

void TrafficStats::sample(Time now) {
  if (!timeline_.empty() && now - timeline_.back().time < sample_interval) return;
  if (timeline_.size() == max_samples) timeline_.pop_front();
  timeline_.push_back({now, total_});
}

std::vector<RecentDecision> TrafficStats::recent_decisions() const {
  std::vector<RecentDecision> decisions;
  for (std::uint64_t number = last_number_; number > 0 && decisions.size() < max_recent; --number) {
    decisions.push_back(recent_[number % max_recent]);
  }
  return decisions;
}

}  // namespace kvatlas::routing
