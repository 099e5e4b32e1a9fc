#include "log_writer.hpp"

#include "event_splitter.hpp"
#include "log_state.hpp"

namespace kvatlas::logs {
namespace {

using Kind = LogRecord::Kind;

/// A few hundred kilobytes of text: a damaged line loses little, and line-based tools cope.
constexpr std::size_t max_line_blocks = 8192;

LogRecord record_of(Kind kind, const CatalogSource& source, const EventBatch& events = {}) {
  LogRecord record{.kind = kind, .source = source.key(), .events = events};
  if (record.source.model == unnamed_model) record.source.model.clear();
  return record;
}

}  // namespace

LogWriter::LogWriter(const Catalog& catalog, const RotatingFileOptions& options) : catalog_(catalog), file_(options) {
  start_file();
}

void LogWriter::described(const CatalogSource& source) {
  change([&] {
    write_source(source);
    // Says that nothing is left of what an earlier recording knew of it.
    if (described_.insert(source.id()).second) write_snapshot(source);
  });
}

void LogWriter::applied(const CatalogSource& source, const EventBatch& events) {
  if (events.empty()) return;
  change([&] {
    const auto write_events = [&](const EventBatch& part) { write(record_of(Kind::events, source, part)); };
    EventSplitter splitter(max_line_blocks, write_events);
    events.play(splitter);
    write_events(splitter.rest());
  });
}

void LogWriter::gap(const CatalogSource& source) {
  change([&] { write(record_of(Kind::gap, source)); });
}

void LogWriter::replaced(const CatalogSource& source) {
  change([&] { write_snapshot(source); });
}

void LogWriter::closed(const CatalogSource& source, bool said_goodbye) {
  change([&] {
    described_.erase(source.id());
    LogRecord record = record_of(Kind::left, source);
    record.said_goodbye = said_goodbye;
    write(std::move(record));
  });
}

void LogWriter::add(LogRecord record) {
  change([&] { write(std::move(record)); });
}

void LogWriter::flush() {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) throw std::runtime_error(failure_);
  try {
    file_.flush();
  } catch (const std::runtime_error& error) {
    failure_ = error.what();
    throw;
  }
}

// Files rotate only here, inside an observer's call, because only then is the catalog just what the log has said.
void LogWriter::change(const std::function<void()>& write_lines) {
  const std::lock_guard lock(mutex_);
  if (!failure_.empty()) return;
  try {
    time_ = std::max(time_ + LogTime::duration(1), log_time_now());
    write_lines();
    if (file_.rotation_due(Clock::now())) {
      file_.rotate();
      time_ += LogTime::duration(1);
      start_file();
      file_.flush();
    }
  } catch (const std::runtime_error& error) {
    failure_ = error.what();
  }
}

void LogWriter::start_file() {
  write({.kind = Kind::start});
  for (const auto& source : catalog_.sources()) {
    write_source(*source);
    write_snapshot(*source);
  }
  file_.end_preamble(Clock::now());
}

void LogWriter::write(LogRecord record) {
  record.time = time_;
  file_.write_line(encode_log_record(record));
  ++lines_;
}

void LogWriter::write_source(const CatalogSource& source) {
  LogRecord record = record_of(Kind::source, source);
  record.info = source.info();
  record.count_copies = source.counts_copies();
  write(std::move(record));
}

void LogWriter::write_snapshot(const CatalogSource& source) {
  std::uint32_t parts = 0;
  const auto write_part = [&](const EventBatch& events, bool last) {
    LogRecord record = record_of(Kind::snapshot, source, events);
    record.part = ++parts;
    record.last_part = last;
    write(std::move(record));
  };
  EventSplitter splitter(max_line_blocks, [&](const EventBatch& events) { write_part(events, false); });
  source.dump(splitter);
  write_part(splitter.rest(), true);
}

}  // namespace kvatlas::logs
