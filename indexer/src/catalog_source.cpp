#include <utility>

#include "indexer/catalog.hpp"
#include "indexer/source_access.hpp"

namespace kvatlas {

std::string_view to_string(FeedKind kind) {
  constexpr std::array<std::string_view, 5> names{"none", "nats", "zmq", "dynamo", "log"};
  return names.at(static_cast<std::size_t>(kind));
}

std::string_view to_string(SyncState state) {
  constexpr std::array<std::string_view, 4> names{"exact", "recovering", "partial", "trimmed"};
  return names.at(static_cast<std::size_t>(state));
}

CatalogSource::CatalogSource(Catalog& catalog, SourceId id, SourceKey key, FeedKind feed, bool count_copies,
                             std::unique_ptr<Index::Source> blocks)
    : catalog_(catalog),
      id_(id),
      key_(std::move(key)),
      feed_(feed),
      count_copies_(count_copies),
      blocks_(std::move(blocks)) {}

void CatalogSource::write(const std::function<void(Index::Source&)>& change) {
  const std::lock_guard write_guard(write_mutex_);
  if (!blocks_) return;
  change(*blocks_);
  const SourceCounts counts = blocks_->counts();
  const std::lock_guard guard(mutex_);
  if (counts.clears != counts_.clears) trimmed_ = false;
  if (counts.trimmed_blocks != counts_.trimmed_blocks) trimmed_ = true;
  counts_ = counts;
}

void CatalogSource::apply(const EventBatch& events) {
  write([&](Index::Source& blocks) { events.play(blocks); });
  catalog_.wrote(events.block_count());
}

void CatalogSource::replace(const EventBatch& events) {
  write([&](Index::Source& blocks) {
    blocks.replace([&](EventSink& sink) { events.play(sink); });
    trimmed_ = false;
    ++replacements_;
  });
  catalog_.wrote(events.block_count());
}

void CatalogSource::clear() { replace({}); }

void CatalogSource::edit(const std::function<void(Resolver&)>& change) {
  write([&](Index::Source& blocks) { edit_source(blocks, change); });
}

void CatalogSource::set_prompt_listener(std::shared_ptr<const PromptListener> listener) {
  const std::lock_guard guard(mutex_);
  prompt_listener_ = std::move(listener);
}

std::shared_ptr<const PromptListener> CatalogSource::prompt_listener() const {
  const std::lock_guard guard(mutex_);
  const bool has_unknown_blocks = status_.state != SyncState::exact || counts_.orphan_blocks > 0;
  return status_.connected && has_unknown_blocks ? prompt_listener_ : nullptr;
}

void CatalogSource::set_order_outlet(std::shared_ptr<const OrderOutlet> outlet) {
  const std::lock_guard guard(mutex_);
  order_outlet_ = std::move(outlet);
}

void CatalogSource::send_order(std::uint64_t id, FetchOrder order) const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const OrderOutlet> outlet = order_outlet_;
  lock.unlock();
  if (outlet) (*outlet)(id, std::move(order));
}

Dump CatalogSource::begin_dump() const {
  const std::lock_guard write_guard(write_mutex_);
  return blocks_ ? kvatlas::begin_dump(*blocks_) : [](EventSink&) {};
}

SourceInfo CatalogSource::info() const {
  const std::lock_guard guard(mutex_);
  return info_;
}

void CatalogSource::set_info(const SourceInfo& info) {
  validate(info);
  SourceInfo old;
  {
    const std::lock_guard guard(mutex_);
    old = std::exchange(info_, info);
  }
  if (old.block_size != 0 && info.block_size != 0 && old.block_size != info.block_size) clear();
  block_size_ = info.block_size;
  if (old.group_blocks != info.group_blocks) {
    write([&](Index::Source& blocks) { blocks.set_group_blocks(info.group_blocks); });
  }
  if (old.needs_resume_points != info.needs_resume_points) {
    write([&](Index::Source& blocks) { blocks.set_needs_resume_points(info.needs_resume_points); });
    needs_resume_points_ = info.needs_resume_points != std::array<bool, tier_count>{};
  }
  old.rates = info.rates;
  old.running_requests = info.running_requests;
  old.waiting_requests = info.waiting_requests;
  old.problem = info.problem;
  if (old != info) catalog_.describe_again(key_);
}

SyncState CatalogSource::state() const {
  return trimmed_ && status_.state != SyncState::recovering ? SyncState::trimmed : status_.state;
}

FeedStatus CatalogSource::status() const {
  const std::lock_guard guard(mutex_);
  FeedStatus status = status_;
  status.state = state();
  return status;
}

void CatalogSource::update_status(const std::function<void(FeedStatus&)>& change) {
  const std::lock_guard guard(mutex_);
  change(status_);
}

SourceCounts CatalogSource::counts() const {
  const std::lock_guard guard(mutex_);
  return counts_;
}

SourceVitals CatalogSource::vitals() const {
  const std::lock_guard guard(mutex_);
  return {state(),
          status_.silent,
          info_.block_size,
          counts_.blocks,
          info_.capacity_blocks,
          counts_.removed_blocks,
          counts_.clears + replacements_,
          info_.rates,
          needs_resume_points_,
          info_.peer.address.empty() ? std::nullopt : std::optional(info_.peer.family),
          info_.peer.fetches && order_outlet_ && status_.connected};
}

}  // namespace kvatlas
