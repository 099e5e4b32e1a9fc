#include "relay/relay.hpp"

#include <utility>

#include "base/address.hpp"
#include "base/log.hpp"
#include "events/engine/checkpoint.hpp"
#include "relay/checkpoint_file.hpp"
#include "transport/publisher_access.hpp"

namespace kvatlas {
namespace {

constexpr auto connect_grace = std::chrono::seconds(1);
constexpr auto min_save_interval = std::chrono::seconds(1);
/// Checkpoints get at most one part in this many of the time.
constexpr int save_time_share = 50;
/// A router's report of a prompt comes through the broker, so the engine's stores may overtake it by this much.
constexpr auto prompt_report_lag = std::chrono::milliseconds(250);

}  // namespace

Relay::Relay(RelayOptions options) : options_(std::move(options)), prompts_(prompt_report_lag) {
  PublisherOptions& publisher = options_.publisher;
  publisher.info.url = bracket_ipv6(publisher.info.url);
  if (!publisher.info.url.empty()) Url::parse(publisher.info.url);
  // Saving replaces whatever has the name, even /dev/null.
  std::error_code unknown;
  if (const auto status = std::filesystem::status(options_.checkpoint, unknown);
      exists(status) && !is_regular_file(status)) {
    throw std::invalid_argument(
        fmt::format("{} is not a regular file; give --checkpoint a file's path, or use --no-checkpoint",
                    options_.checkpoint.string()));
  }
  publisher.count_copies = options_.engine.counts_copies();
  publisher.info.block_size = options_.engine.block_size;
  publisher.info.in_engine = false;
  publisher.info.history_complete = false;
  follower_ = &reader_.add(publisher.source, options_.address, options_.engine, std::bind_front(&Relay::update, this));
  start_publisher();
  log::info("relaying worker {} of model {}: {} {}", publisher.source.worker, publisher.source.model,
            options_.address.bind ? "listening on" : "dialling", options_.address.endpoint);
  if (!options_.checkpoint.empty()) restore();
}

void Relay::start_publisher() {
  publisher_.emplace(options_.publisher);
  PublisherAccess::listen_for_prompts(*publisher_,
                                      [this](PromptReport report) { prompts_.push(std::move(report), Clock::now()); });
}

void Relay::restore() {
  const std::string path = options_.checkpoint.string();
  std::string bytes;
  try {
    bytes = read_checkpoint_file(path);
    if (follower_->restore(bytes, CheckpointOrigin::file)) log::info("starting from the checkpoint {}", path);
  } catch (const std::runtime_error& error) {
    if (!looks_like_checkpoint(bytes)) {
      throw std::invalid_argument(
          fmt::format("{} is not a checkpoint, and would be overwritten; give --checkpoint another path", path));
    }
    log::warn("the checkpoint {} is not used: {}", path, error.what());
  }
}

void Relay::run() {
  reader_.run();
  if (Clock::now() >= next_save_) save();
}

void Relay::save() {
  if (options_.checkpoint.empty() || batches_ == saved_batches_) return;
  const Time start = Clock::now();
  try {
    const std::string bytes = follower_->checkpoint([this](EventSink& sink) { publisher_->dump(sink); });
    if (!bytes.empty()) write_checkpoint_file(options_.checkpoint, bytes);
    saved_batches_ = batches_;
    save_error_.clear();
  } catch (const std::runtime_error& error) {
    if (std::exchange(save_error_, error.what()) != error.what()) {
      log::warn("cannot write the checkpoint {}: {}; give --checkpoint a path that can be written",
                options_.checkpoint.string(), error.what());
    }
  }
  next_save_ = start + std::max<Duration>(min_save_interval, (Clock::now() - start) * save_time_share);
}

std::string Relay::problem(const EngineStream& stream, const EngineLink& link) const {
  if (!link.connected) return Clock::now() - started_ < connect_grace ? "" : link.error;
  if (!link.topic_problem.empty()) return link.topic_problem;
  if (std::string problem = stream.problem(); !problem.empty()) return problem;
  if (!has_events_ && stream.totals().undecodable > 0) {
    return fmt::format("the engine's events are undecodable ({}); check that {} is its KV event socket",
                       stream.totals().last_error, options_.address.endpoint);
  }
  if (has_other_ranks_) return "batches of several data-parallel ranks arrive; run one relay for each rank's port";
  return {};
}

void Relay::update(std::size_t index, EngineStream& stream, const EventBatch& events, const EngineLink& link) {
  if (index > 0) {
    has_other_ranks_ = true;
    return;
  }
  PublisherOptions& publisher = options_.publisher;
  // Routers cannot check an engine without a URL, so only a goodbye can tell them that it has gone.
  if (link.given_up && publisher.info.url.empty()) {
    if (publisher_) log::warn("the engine has been away for --forget-after, and is not announced until it is back");
    return publisher_.reset();
  }
  if (!publisher_) start_publisher();
  if (options_.learn_rank && stream.rank().value_or(publisher.source.dp_rank) != publisher.source.dp_rank) {
    publisher.source.dp_rank = *stream.rank();
    start_publisher();
  }
  has_events_ = has_events_ || !events.empty();
  batches_ = stream.totals().batches;

  SourceInfo info = publisher.info;
  stream.describe(info);
  info.problem = problem(stream, link);
  log_changes(stream, info);
  // The block size must come before the events, and the claim to be complete after them.
  const bool complete = info.history_complete;
  info.history_complete = complete && publisher.info.history_complete;
  const auto announce = [&] {
    if (info != publisher.info) publisher_->set_info(publisher.info = info);
  };
  announce();
  events.play(*publisher_);
  stream.learn(prompts_, events, Clock::now(), std::bind_front(&PublisherAccess::edit_mirror, std::ref(*publisher_)));
  info.history_complete = complete;
  announce();
}

void Relay::log_changes(const EngineStream& stream, const SourceInfo& info) {
  const StreamTotals& totals = stream.totals();
  if (!info.problem.empty() && info.problem != options_.publisher.info.problem) log::warn("{}", info.problem);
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
