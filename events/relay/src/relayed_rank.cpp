#include "relay/relayed_rank.hpp"

#include <utility>

#include "base/log.hpp"
#include "transport/publisher_access.hpp"

namespace kvatlas {
namespace {

/// A router's report of a prompt comes through the broker, so the engine's stores may overtake it by this much.
constexpr auto prompt_report_lag = std::chrono::milliseconds(250);

}  // namespace

RelayedRank::RelayedRank(PublisherOptions options, bool learns_rank)
    : options_(std::move(options)),
      learns_rank_(learns_rank),
      given_capacity_(options_.info.capacity_blocks),
      prompts_(prompt_report_lag) {
  start_publisher();
}

void RelayedRank::start_publisher() {
  publisher_.emplace(options_);
  PublisherAccess::listen_for_prompts(*publisher_,
                                      [this](PromptReport report) { prompts_.push(std::move(report), Clock::now()); });
}

void RelayedRank::dump(EventSink& sink) {
  if (publisher_) publisher_->dump(sink);
}

void RelayedRank::update(EngineStream& stream, const EventBatch& events, const EngineLink& link, std::string problem,
                         const PolledEvents::Capacity& capacity) {
  // Routers cannot check an engine without a URL, so only a goodbye can tell them that it has gone.
  if (link.given_up && options_.info.url.empty()) {
    if (publisher_) log::warn("the engine has been away for --forget-after, and is not announced until it is back");
    return publisher_.reset();
  }
  if (!publisher_) start_publisher();
  if (learns_rank_ && stream.rank().value_or(options_.source.dp_rank) != options_.source.dp_rank) {
    options_.source.dp_rank = *stream.rank();
    start_publisher();
  }

  SourceInfo info = options_.info;
  stream.describe(info);
  info.problem = std::move(problem);
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    if (given_capacity_[tier] == 0) info.capacity_blocks[tier] = capacity[tier];
  }
  log_changes(stream, info);
  // The block size must come before the events, and the claim to be complete after them.
  const bool complete = info.history_complete;
  info.history_complete = complete && options_.info.history_complete;
  const auto announce = [&] {
    if (info != options_.info) publisher_->set_info(options_.info = info);
  };
  announce();
  events.play(*publisher_);
  stream.learn(prompts_, events, Clock::now(), std::bind_front(&PublisherAccess::edit_mirror, std::ref(*publisher_)));
  info.history_complete = complete;
  announce();
}

void RelayedRank::log_changes(const EngineStream& stream, const SourceInfo& info) {
  const StreamTotals& totals = stream.totals();
  if (!info.problem.empty() && info.problem != options_.info.problem) log::warn("{}", info.problem);
  if (std::exchange(logged_restarts_, totals.restarts) != totals.restarts) log::info("the engine restarted");
  if (const StreamState state = stream.state();
      state != StreamState::recovering && std::exchange(logged_state_, state) != state) {
    if (state == StreamState::exact) {
      log::info("the mirror is exact");
    } else {
      log::info("the mirror is partial: {}",
                totals.last_error.empty() ? "the engine's history is not known" : totals.last_error);
    }
  }
  const SkipCounts skipped = stream.skipped();
  for (std::size_t i = 0; i < skip_names.size(); ++i) {
    const auto reason = static_cast<Skip>(i);
    if (skipped[reason] > 0 && logged_skips_[reason] == 0) log::info("events are being skipped: {}", skip_names[i]);
  }
  logged_skips_ = skipped;
}

}  // namespace kvatlas
