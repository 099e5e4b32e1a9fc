#include "relay/relay.hpp"

#include <utility>

#include "base/address.hpp"
#include "base/log.hpp"
#include "events/engine/checkpoint.hpp"
#include "relay/checkpoint_file.hpp"

namespace kvatlas {
namespace {

constexpr auto connect_grace = std::chrono::seconds(1);
constexpr auto min_save_interval = std::chrono::seconds(1);
/// Checkpoints get at most one part in this many of the time.
constexpr int save_time_share = 50;

}  // namespace

Relay::Relay(RelayOptions options) : options_(std::move(options)) {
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
  EngineSourceOptions& source = options_.source;
  source.url = publisher.info.url;
  publisher.count_copies = source.engine.counts_copies();
  publisher.info.block_size = source.engine.block_size;
  publisher.info.in_engine = false;
  publisher.info.history_complete = false;
  source_ = EngineSource::open(publisher.source, source, std::bind_front(&Relay::update, this));
  rank_at(0);
  const char* const socket_use = source.address.bind ? "listening on" : "dialling";
  log::info("relaying worker {} of model {}: {} {}", publisher.source.worker, publisher.source.model,
            source.polls() ? "polling" : socket_use, source.polls() ? source.url : source.address.endpoint);
  if (!options_.checkpoint.empty()) restore();
}

RelayedRank& Relay::rank_at(std::size_t index) {
  if (const auto known = ranks_.find(index); known != ranks_.end()) return known->second;
  PublisherOptions publisher = options_.publisher;
  publisher.source.dp_rank += static_cast<std::uint32_t>(index);
  return ranks_.try_emplace(index, std::move(publisher), options_.learn_rank).first->second;
}

void Relay::restore() {
  const std::string path = options_.checkpoint.string();
  std::string bytes;
  try {
    bytes = read_checkpoint_file(path);
    if (source_->first().restore(bytes, CheckpointOrigin::file)) log::info("starting from the checkpoint {}", path);
  } catch (const std::runtime_error& error) {
    if (!looks_like_checkpoint(bytes)) {
      throw std::invalid_argument(
          fmt::format("{} is not a checkpoint, and would be overwritten; give --checkpoint another path", path));
    }
    log::warn("the checkpoint {} is not used: {}", path, error.what());
  }
}

void Relay::run() {
  source_->run();
  const Time start = Clock::now();
  if (start < next_save_ || options_.checkpoint.empty() || batches_ == saved_batches_) return;
  // While the disk is still busy with an earlier checkpoint, this one is left out.
  [[maybe_unused]] const bool accepted = saver_.post(begin_save());
  next_save_ = start + std::max<Duration>(min_save_interval, (Clock::now() - start) * save_time_share);
}

void Relay::finish() {
  saver_.close();
  if (!options_.checkpoint.empty() && batches_ != saved_batches_) begin_save()();
}

std::function<void()> Relay::begin_save() {
  EventBatch blocks;
  rank_at(0).dump(blocks);
  auto encode = source_->first().begin_checkpoint(std::bind_front(&EventBatch::play, std::move(blocks)));
  return [this, encode = std::move(encode), batches = batches_] {
    try {
      if (const std::string bytes = encode(); !bytes.empty()) write_checkpoint_file(options_.checkpoint, bytes);
      saved_batches_ = batches;
      save_error_.clear();
    } catch (const std::runtime_error& error) {
      if (std::exchange(save_error_, error.what()) != error.what()) {
        log::warn("cannot write the checkpoint {}: {}; give --checkpoint a path that can be written",
                  options_.checkpoint.string(), error.what());
      }
    }
  };
}

std::string Relay::problem(const EngineStream& stream, const EngineLink& link) const {
  if (!link.connected) return Clock::now() - started_ < connect_grace ? "" : link.error;
  if (!link.topic_problem.empty()) return link.topic_problem;
  if (std::string problem = stream.problem(); !problem.empty()) return problem;
  if (!has_events_ && stream.totals().undecodable > 0) {
    return fmt::format("the engine's events are undecodable ({}); check that {} is its KV event socket",
                       stream.totals().last_error, options_.source.address.endpoint);
  }
  if (has_other_ranks_) return "batches of several data-parallel ranks arrive; run one relay for each rank's port";
  return {};
}

void Relay::update(std::size_t index, EngineStream& stream, const EventBatch& events, const EngineLink& link) {
  if (index > 0 && !options_.source.polls()) {
    has_other_ranks_ = true;
    return;
  }
  has_events_ = has_events_ || !events.empty();
  if (index == 0) batches_ = stream.totals().batches;
  rank_at(index).update(stream, events, link, problem(stream, link), source_->capacity(index));
}

}  // namespace kvatlas
