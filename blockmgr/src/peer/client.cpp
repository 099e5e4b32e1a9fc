#include "client.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "handshake.hpp"

namespace kvatlas::blockmgr::peer {
namespace {

/// Marks the blocks without a seal as failed.
CopyResult completed(CopyResult result, std::size_t blocks) {
  for (std::size_t i = result.seals.size(); i < blocks; ++i) result.failed.push_back(static_cast<std::uint32_t>(i));
  return result;
}

}  // namespace

void Client::fetch(CopyOrder order, Time deadline, std::function<void(CopyResult)> done) {
  const std::size_t blocks = order.blocks.size();
  if (threads_.post([this, order = std::move(order), deadline, done] { done(carry_out(order, deadline)); })) return;
  done(completed({.error = "too many fetches are under way", .outcome = FetchOutcome::busy}, blocks));
}

CopyResult Client::carry_out(const CopyOrder& order, Time deadline) {
  CopyResult result;
  std::string source = "a source";
  try {
    if (!self_.blocks.host) throw Error(FetchOutcome::no_room, "this worker has no host tier");
    const Endpoint endpoint = self_.key.verify(order.peer, rank_);
    source = endpoint.address.text();
    result.outcome = ask_at(endpoint, order.blocks, deadline, result.seals);
    if (result.outcome != FetchOutcome::complete)
      result.error = fmt::format("{}: {}", source, to_string(result.outcome));
  } catch (const std::exception& error) {
    const auto* const known = dynamic_cast<const Error*>(&error);
    result.outcome = known != nullptr ? known->outcome : FetchOutcome::cancelled;
    result.error = fmt::format("{}: {}", source, error.what());
  }
  return completed(std::move(result), order.blocks.size());
}

FetchOutcome Client::ask_at(const Endpoint& source, std::span<const BlockCopy> blocks, Time deadline,
                            std::vector<Seal>& seals) {
  Line line = take_idle(source.address.text());
  const auto use_line = [&] {
    const FetchOutcome outcome =
        ask({*line.stream, self_.blocks, self_.nixl.get(), line.nixl_peer}, source.epoch, blocks, deadline, seals);
    keep(std::move(line));
    return outcome;
  };
  try {
    if (line.stream) return use_line();
  } catch (const Error& error) {
    // The source may have closed the connection while it was idle.
    if (error.outcome != FetchOutcome::unreachable || !seals.empty()) throw;
  }
  line = {source.address.text(), Stream::dial(source.address, std::min(deadline, Clock::now() + stall_limit))};
  shake_hands(*line.stream, Side::client, self_.key, self_.wants_tls);
  return use_line();
}

Client::Line Client::take_idle(const std::string& address) {
  const std::lock_guard guard(mutex_);
  const auto found = std::ranges::find(idle_, address, &Line::address);
  if (found == idle_.end()) return {};
  Line line = std::move(*found);
  idle_.erase(found);
  return line;
}

void Client::keep(Line line) {
  const std::lock_guard guard(mutex_);
  idle_.push_front(std::move(line));
  if (idle_.size() > max_idle_connections) idle_.pop_back();
}

}  // namespace kvatlas::blockmgr::peer
