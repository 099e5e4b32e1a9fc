#include "log_state.hpp"

#include <numeric>

#include "base/log.hpp"
#include "event_splitter.hpp"

namespace kvatlas::logs {
namespace {

using Kind = LogRecord::Kind;

class ChurnCounter final : public EventSink {
 public:
  explicit ChurnCounter(SourceTally& tally) : tally_(tally) {}
  void stored(Tier, std::optional<BlockName>, std::span<const StoredBlock> blocks) override {
    tally_.stored_blocks += blocks.size();
  }
  void stored_by_name(Tier, std::span<const BlockName> names) override { tally_.stored_blocks += names.size(); }
  void removed(Tier, std::span<const BlockName> names) override { tally_.removed_blocks += names.size(); }
  void cleared() override { ++tally_.clears; }

 private:
  SourceTally& tally_;
};

void note_peak(SourceTally& tally, const SourceCounts& counts) {
  tally.peak_blocks = std::max(tally.peak_blocks, std::reduce(counts.blocks.begin(), counts.blocks.end()));
}

}  // namespace

LogState::LogState(Catalog& catalog, LogStateOptions options, std::vector<SyncObserver*> observers)
    : catalog_(catalog), options_(std::move(options)), observers_(std::move(observers)) {}

SourceKey LogState::named(SourceKey key) const {
  if (key.model.empty()) key.model = options_.model.empty() ? unnamed_model : options_.model;
  return key;
}

void LogState::check(const SourceKey& key) const try {
  validate(named(key));
} catch (const std::invalid_argument& error) {
  throw DecodeError(error.what());
}

void LogState::play(const LogRecord& record) {
  if (record.kind == Kind::start) return;
  const SourceKey key = named(record.source);
  auto found = entries_.find(key);
  if (found == entries_.end()) {
    check(key);
    found = entries_.try_emplace(key).first;
  }
  Entry& entry = found->second;

  const bool snapshot_goes_on = record.kind == Kind::snapshot && record.part > entry.snapshot_part;
  if (entry.snapshot_part && !snapshot_goes_on) {
    count_gap(entry);
    swap_in_snapshot(entry);
  }
  if (record.kind == Kind::left) return close(entry, record.said_goodbye);
  if (record.kind == Kind::source) return describe(entry, key, record.info, record.count_copies);
  if (!entry.tally.source) describe(entry, key, {}, false);

  if (record.kind == Kind::events) play_events(entry, record);
  if (record.kind == Kind::snapshot) add_snapshot_part(entry, record);
  if (record.kind == Kind::gap) count_gap(entry);
}

void LogState::finish() {
  for (auto& [key, entry] : entries_) {
    if (!entry.snapshot_part) continue;
    log::warn("the log ends inside a snapshot of worker {}, so some of its blocks are unknown", key.worker);
    count_gap(entry);
    swap_in_snapshot(entry);
  }
}

void LogState::describe(Entry& entry, const SourceKey& key, SourceInfo info, bool count_copies) {
  std::shared_ptr<CatalogSource>& source = entry.tally.source;
  if (source && source->counts_copies() != count_copies) close(entry, true);
  if (!source) source = catalog_.open(key, FeedKind::log, count_copies);
  if (info.block_size == 0) info.block_size = options_.block_size;
  source->set_info(info);
  entry.tally.block_size = info.block_size;
  for (SyncObserver* observer : observers_) observer->described(*source);
}

void LogState::play_events(Entry& entry, const LogRecord& record) {
  if (record.sequence) {
    // Ids that go back are no reason to drop events: Dynamo's own replay applies every line.
    if (entry.last_sequence && *record.sequence > *entry.last_sequence + 1) count_gap(entry);
    entry.last_sequence = record.sequence;
  }
  if (record.skip) {
    const std::string_view reason = skip_names[static_cast<std::size_t>(*record.skip)];
    if (++entry.tally.skipped[reason] == 1) log::warn("skipping events of worker {}: {}", record.source.worker, reason);
  }
  ChurnCounter counter(entry.tally);
  record.events.play(counter);
  if (!options_.event_by_event) return apply(entry, record.events);

  EventSplitter splitter(1, [&](const EventBatch& event) { apply(entry, event); });
  record.events.play(splitter);
  apply(entry, splitter.rest());
}

void LogState::apply(Entry& entry, const EventBatch& events) {
  if (events.empty()) return;
  SourceTally& tally = entry.tally;
  const SourceCounts before = tally.source->counts();
  tally.source->apply(events);
  const SourceCounts after = tally.source->counts();
  tally.orphaned_blocks += after.orphaned_blocks - before.orphaned_blocks;
  tally.unknown_names += after.unknown_names - before.unknown_names;
  if (after.refused_stores > before.refused_stores) {
    tally.skipped["refused_store"] += after.refused_stores - before.refused_stores;
  }
  note_peak(tally, after);
  for (SyncObserver* observer : observers_) observer->applied(*tally.source, events);
}

void LogState::add_snapshot_part(Entry& entry, const LogRecord& record) {
  if (record.part != entry.snapshot_part.value_or(0) + 1) count_gap(entry);
  entry.snapshot_part = record.part;
  record.events.play(entry.snapshot);
  if (record.last_part) swap_in_snapshot(entry);
}

void LogState::swap_in_snapshot(Entry& entry) {
  CatalogSource& source = *entry.tally.source;
  source.replace(entry.snapshot);
  entry.snapshot = {};
  entry.snapshot_part.reset();
  note_peak(entry.tally, source.counts());
  for (SyncObserver* observer : observers_) observer->replaced(source);
}

void LogState::count_gap(Entry& entry) {
  ++entry.tally.gaps;
  for (SyncObserver* observer : observers_) observer->gap(*entry.tally.source);
}

void LogState::close(Entry& entry, bool said_goodbye) {
  const std::shared_ptr<CatalogSource> source = std::move(entry.tally.source);
  if (!source) return;
  catalog_.close(*source);
  for (SyncObserver* observer : observers_) observer->closed(*source, said_goodbye);
}

void LogState::set_skipped(const SourceKey& key, std::string_view reason, std::uint64_t count) {
  const auto found = entries_.find(named(key));
  if (found != entries_.end()) found->second.tally.skipped[reason] = count;
}

void LogState::each_tally(const std::function<void(const SourceKey&, const SourceTally&)>& visit) const {
  for (const auto& [key, entry] : entries_) visit(key, entry.tally);
}

}  // namespace kvatlas::logs
