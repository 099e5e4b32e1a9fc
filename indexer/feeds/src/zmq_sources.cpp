#include "zmq_sources.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "stream_status.hpp"

namespace kvatlas {

ZmqSources::~ZmqSources() {
  for (const Slot& slot : slots_) {
    if (slot.source) catalog_.close(*slot.source);
  }
}

bool ZmqSources::has_source(const SourceKey& key) const {
  return std::any_of(slots_.begin(), slots_.end(), [&](const Slot& slot) {
    return slot.source && !slot.source->closed() && slot.source->key() == key;
  });
}

void ZmqSources::open_as(std::size_t index, const SourceKey& key) {
  Slot& slot = slots_[index];
  const auto old = std::exchange(slot.source, catalog_.open(key, FeedKind::zmq, worker.engine.counts_copies()));
  slot.info = {.block_size = worker.engine.block_size, .url = worker.url, .in_engine = false};
  slot.source->set_info(slot.info);
  // The first batch may move the stream to another rank's source, and the prompt that caused it has been reported.
  if (!slot.prompts) slot.prompts = std::make_shared<PromptInbox>();
  slot.source->set_prompt_listener(std::make_shared<const PromptListener>(
      [prompts = slot.prompts](PromptReport report) { prompts->push(std::move(report), Clock::now()); }));
  if (old) catalog_.close(*old);
}

void ZmqSources::open_if_free(std::size_t index, std::uint32_t rank) {
  SourceKey key = worker.key;
  key.dp_rank = rank;
  if (catalog_.find(key)) return;
  try {
    open_as(index, key);
  } catch (const CatalogFull& full) {
    log::warn("worker {}, rank {}: {}", key.worker, rank, full.what());
  }
}

void ZmqSources::update(std::size_t index, EngineStream& stream, const EventBatch& events, const EngineLink& link) {
  if (index >= slots_.size()) slots_.resize(index + 1);
  Slot& slot = slots_[index];
  if (!link.given_up && std::exchange(slot.departed, false)) open_if_free(index, slot.source->key().dp_rank);
  if (stream.rank() && std::exchange(slot.rank, stream.rank()) != stream.rank()) open_if_free(index, *slot.rank);
  if (!slot.source) return;

  SourceInfo info = slot.info;
  stream.describe(info);
  info.url = worker.url;
  info.problem = link.topic_problem.empty() ? stream.problem() : link.topic_problem;
  if (info != slot.info) {
    slot.source->set_info(info);
    slot.info = std::move(info);
  }
  if (!events.empty()) slot.source->apply(events);
  stream.learn(*slot.prompts, events, Clock::now(), [&](const auto& change) { slot.source->edit(change); });

  const auto write_status = [&](FeedStatus& status) {
    copy_totals(stream.totals(), stream.skipped(), status);
    if (link.unknown_topics > 0) status.skipped["unknown_topic"] = link.unknown_topics;
    status.state = sync_state_of(stream.state());
    status.connected = link.connected;
    if (!link.connected) status.last_error = link.error;
    status.silent = link.away_for(Clock::now()) >= options_.silent_after;
    status.last_heard = status.silent ? link.last_alive : link.last_heard;
    if (!events.empty()) status.last_event = Clock::now();
  };
  slot.source->update_status(std::ref(write_status));
  // A worker that was added with a URL stays, since its health checks show whether it is up.
  if (link.given_up && worker.url.empty() && !slot.source->closed() && !options_.engine_lives(*slot.source)) {
    catalog_.close(*slot.source);
    slot.departed = true;
  }

  // Undecodable batches may come at any rate, so they are left to the status.
  const StreamTotals& totals = stream.totals();
  if (const std::uint64_t losses = totals.restarts + totals.failed_recoveries; losses != slot.logged_losses) {
    slot.logged_losses = losses;
    if (!totals.last_error.empty())
      log::info("worker {}, rank {}: {}", worker.key.worker, slot.source->key().dp_rank, totals.last_error);
  }
}

}  // namespace kvatlas
