// Writes each change of a catalog to an event log. Every file starts with the state of every source, so that it can be
// replayed alone. All methods are thread-safe.
#pragma once

#include <set>

#include "format/log_record.hpp"
#include "indexer/sync_options.hpp"
#include "log/format/rotating_file.hpp"

namespace kvatlas::logs {

class LogWriter final : public SyncObserver {
 public:
  /// The catalog must outlive this object. Throws std::runtime_error if the file cannot be started.
  LogWriter(const Catalog& catalog, const RotatingFileOptions& options);

  void described(const CatalogSource& source) override;
  void applied(const CatalogSource& source, const EventBatch& events) override;
  void gap(const CatalogSource& source) override;
  void replaced(const CatalogSource& source) override;
  void closed(const CatalogSource& source, bool said_goodbye) override;

  /// Writes a record that does not come from the catalog.
  void add(LogRecord record);

  /// Throws std::runtime_error if this or any earlier write failed. Nothing is written after a failure.
  void flush();

  std::uint64_t lines() const { return lines_; }

 private:
  void change(const std::function<void()>& write_lines);
  void start_file();
  void write(LogRecord record);
  void write_source(const CatalogSource& source);
  void write_snapshot(const CatalogSource& source);

  const Catalog& catalog_;
  std::atomic<std::uint64_t> lines_{0};

  std::mutex mutex_;
  RotatingFile file_;
  std::set<SourceId> described_;
  /// The timestamp of the change being written. It never decreases, even if the system clock is set back.
  LogTime time_ = log_time_now();
  std::string failure_;
};

}  // namespace kvatlas::logs
