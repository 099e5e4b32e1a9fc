// The selector's totals, timeline and recent decisions. Not thread-safe.
#pragma once

#include <deque>

#include "decision_input.hpp"

namespace kvatlas::routing {

class TrafficStats {
 public:
  /// `number` counts the decisions.
  void decided(std::uint64_t number, const DecisionInput& input, const Decision& decision, std::string_view request_id);
  void reported(std::uint64_t number, std::uint32_t cached_tokens);
  void count(SourceStats& source, const Traffic& traffic);
  void sample(Time now);

  const Traffic& total() const { return total_; }
  const std::map<std::string, Traffic>& models() const { return models_; }
  std::vector<RecentDecision> recent_decisions() const;
  std::vector<TrafficSample> timeline() const { return {timeline_.begin(), timeline_.end()}; }

 private:
  static constexpr std::size_t max_recent = 100;

  Traffic total_;
  std::map<std::string, Traffic> models_;
  std::deque<TrafficSample> timeline_;
  /// A ring, by number. Its strings keep their memory.
  std::array<RecentDecision, max_recent> recent_;
  std::uint64_t last_number_ = 0;
};

}  // namespace kvatlas::routing
