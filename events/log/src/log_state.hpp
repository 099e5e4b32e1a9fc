// Rebuilds the caches that a log describes, record by record, and counts the events of each. It is not thread-safe.
#pragma once

#include "format/log_record.hpp"
#include "indexer/sync_options.hpp"

namespace kvatlas::logs {

/// Stands in the catalog for a model whose name nobody gave.
inline constexpr const char* unnamed_model = "(unnamed)";

struct LogStateOptions {
  /// The model and the block size to assume for records that give none.
  std::string model;
  std::uint32_t block_size = 0;
  /// Tells the observers of each event alone, so that they see a block that comes and goes within one record.
  bool event_by_event = false;
};

/// Running totals. Snapshots add nothing to them.
struct SourceTally {
  /// Null once the source has left.
  std::shared_ptr<CatalogSource> source;
  std::uint32_t block_size = 0;
  std::uint64_t peak_blocks = 0;
  std::uint64_t stored_blocks = 0;
  std::uint64_t removed_blocks = 0;
  std::uint64_t clears = 0;
  std::uint64_t gaps = 0;
  std::uint64_t orphaned_blocks = 0;
  std::uint64_t unknown_names = 0;
  std::map<std::string_view, std::uint64_t> skipped;
};

class LogState {
 public:
  /// The catalog and the observers must outlive this object.
  LogState(Catalog& catalog, LogStateOptions options, std::vector<SyncObserver*> observers);

  /// Takes any record but frames, which FrameStreams turns into others.
  /// Throws DecodeError for a source key that is not valid, and CatalogFull.
  void play(const LogRecord& record);
  /// Throws DecodeError if play() would refuse this key.
  void check(const SourceKey& key) const;
  /// Applies any snapshot whose last part never came. Call it at the end of the log.
  void finish();

  /// Sets the total of a source's events that were skipped for a reason, which must be a literal.
  void set_skipped(const SourceKey& key, std::string_view reason, std::uint64_t count);

  /// Visits every source that the log has named, in the order of their keys.
  void each_tally(const std::function<void(const SourceKey&, const SourceTally&)>& visit) const;

  const LogStateOptions& options() const { return options_; }

 private:
  struct Entry {
    SourceTally tally;
    std::optional<std::uint64_t> last_sequence;
    /// The parts of a snapshot so far, and the number of the last of them.
    EventBatch snapshot;
    std::optional<std::uint32_t> snapshot_part;
  };

  SourceKey named(SourceKey key) const;
  void describe(Entry& entry, const SourceKey& key, SourceInfo info, bool count_copies);
  void play_events(Entry& entry, const LogRecord& record);
  void apply(Entry& entry, const EventBatch& events);
  void add_snapshot_part(Entry& entry, const LogRecord& record);
  void swap_in_snapshot(Entry& entry);
  void count_gap(Entry& entry);
  void close(Entry& entry, bool said_goodbye);

  Catalog& catalog_;
  const LogStateOptions options_;
  const std::vector<SyncObserver*> observers_;
  std::map<SourceKey, Entry> entries_;
};

}  // namespace kvatlas::logs
