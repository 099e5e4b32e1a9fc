#pragma once

#include <deque>

#include "rank.hpp"

namespace kvatlas::mock {

/// The ranks' load and cache use in Prometheus's text format, under vLLM's names, and the first rank's tiers.
std::string format_metrics(std::deque<Rank>& ranks, const std::string& model);

}  // namespace kvatlas::mock
