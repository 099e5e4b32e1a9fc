#include "network.hpp"

#include <algorithm>

namespace kvatlas::sim {
namespace {

/// The order's way to the worker, and the first round trip to the source.
constexpr Duration latency = std::chrono::milliseconds(1);

}  // namespace

void Network::start(std::size_t worker, std::uint64_t id, FetchOrder order, Time now) {
  const std::size_t source = std::stoul(order.sources.front());
  const std::size_t first = engines_[worker].cached_blocks(order.blocks);
  const std::size_t lent = std::max(first, engines_[source].cached_blocks(order.blocks));

  const double blocks_per_s = settings_.fetch_rate / settings_.block_size;
  const Time deadline = now + order.timeout;
  const Time start = std::min(std::max({now + latency, sending_until_[source], receiving_until_[worker]}), deadline);
  const std::size_t blocks =
      std::min(lent - first, static_cast<std::size_t>(to_seconds(deadline - start) * blocks_per_s));
  const bool is_late = first + blocks < lent;
  const Time end = is_late ? deadline : start + from_ms(1000 * static_cast<double>(blocks) / blocks_per_s);
  sending_until_[source] = std::max(sending_until_[source], end);
  receiving_until_[worker] = std::max(receiving_until_[worker], end);

  const FetchOutcome outcome = is_late                      ? FetchOutcome::late
                               : lent < order.blocks.size() ? FetchOutcome::missing
                                                            : FetchOutcome::complete;
  order.blocks.resize(blocks == 0 ? 0 : first + blocks);
  under_way_.emplace(end, Delivery{id,
                                   worker,
                                   std::move(order.blocks),
                                   {outcome, static_cast<std::uint32_t>(blocks),
                                    std::chrono::ceil<std::chrono::microseconds>(end - now)}});
}

}  // namespace kvatlas::sim
