// The policies. Each gives every eligible candidate a cost, and the lowest wins. docs/routing.md has the formulas.
#pragma once

#include <random>

#include "decision_input.hpp"

namespace kvatlas::routing {

/// Collects the costs of one decision, and keeps the lowest. Ties are broken at random.
class CostTable {
 public:
  CostTable(const DecisionInput& input, std::mt19937_64& random, const SelectOptions& options)
      : input_(input), random_(random), options_(options) {}

  void add(std::size_t position, double cost, std::initializer_list<CostTerm> terms);
  /// From 0 to 1.
  double draw() { return static_cast<double>(random_() >> 11) * 0x1p-53; }

  std::size_t winner() const { return winner_; }
  std::vector<CandidateCost> take_costs() { return std::move(costs_); }
  std::vector<std::size_t> take_runners_up();

 private:
  const DecisionInput& input_;
  std::mt19937_64& random_;
  const SelectOptions& options_;
  std::size_t winner_ = 0;
  double lowest_ = 0;
  std::uint64_t ties_ = 0;
  std::vector<CandidateCost> costs_;
  /// Each cost with its position, if runners-up are wanted.
  std::vector<std::pair<double, std::size_t>> ranking_;
};

void add_default_costs(const DecisionInput& input, CostTable& costs);

/// At least one candidate must be eligible.
Decision decide(PolicyKind policy, const DecisionInput& input, std::mt19937_64& random, const SelectOptions& options);

}  // namespace kvatlas::routing
