// What the default policy charges for computing again a prefix that another source holds.
//
// A recomputed token delays the requests behind it and evicts other blocks, so it costs several tokens of waiting. A
// copy of a widely shared prefix is an investment instead: its price falls with the demand for further copies, and is
// spread over the requests that will use it.
#pragma once

#include "decision_input.hpp"

namespace kvatlas::routing {

class PrefixPrices {
 public:
  /// `best_tokens` is the longest hit among the eligible sources, and `mean_requests` their mean load.
  PrefixPrices(const DecisionInput& input, std::uint32_t best_tokens, double mean_requests);

  /// Of the first `tokens` tokens.
  double up_to(std::uint32_t tokens) const;
  /// Where the widely shared part ends, and the part that is one conversation's own begins.
  std::uint32_t shared_tokens() const { return stretches_.empty() ? 0 : stretches_.back().end; }

 private:
  struct Stretch {
    std::uint32_t end;
    /// For each token.
    double price;
  };

  double shared_price(const History::Node& node, double forks, std::uint32_t end) const;

  const DecisionInput& input_;
  const std::uint32_t best_tokens_;
  const double mean_requests_;
  const double full_price_;
  std::vector<Stretch> stretches_;
};

}  // namespace kvatlas::routing
