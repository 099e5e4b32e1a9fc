#include "log_input.hpp"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "base/line_reader.hpp"
#include "base/log.hpp"

namespace kvatlas::logs {
namespace {

constexpr std::uint64_t max_reported_lines = 100;

/// "logs/kv12" for logs/kv12.jsonl.gz.
std::string stem_of(const std::string& path) { return path.substr(0, path.find('.', path.rfind('/') + 1)); }

std::string series_of(const std::string& path) {
  const std::string stem = stem_of(path);
  return stem.substr(0, stem.find_last_not_of("0123456789") + 1);
}

/// A shell lists kv10.jsonl before kv2.jsonl.
std::vector<std::string> in_rotation_order(std::vector<std::string> paths) {
  const auto in_series = [&](const std::string& path) { return series_of(path) == series_of(paths.front()); };
  if (std::ranges::all_of(paths, in_series)) {
    std::ranges::stable_sort(paths, [](const std::string& a, const std::string& b) {
      return strverscmp(stem_of(a).c_str(), stem_of(b).c_str()) < 0;
    });
  }
  return paths;
}

bool is_of_a_trace(std::string_view line) {
  const auto has = [&](std::string_view text) { return line.find(text) != std::string_view::npos; };
  return has("\"dynamo.request.trace.") || has("\"input_length\"") || has("\"hash_ids\"");
}

/// An object that was never closed, or the zeros that a power cut leaves.
bool is_torn(const Line& line) {
  const bool open = std::ranges::count(line.text, '{') > std::ranges::count(line.text, '}');
  return line.unterminated && ((line.text.starts_with('{') && open) || line.text.ends_with('\0'));
}

}  // namespace

struct LogInput::File {
  std::string path;
  std::string name;
  std::size_t position = 0;
  /// Nothing for a pipe.
  std::optional<std::uint64_t> size_bytes;

  /// A regular file is open only from its first record's turn to its end, so there may be thousands.
  std::unique_ptr<LineReader> reader;
  bool finished = false;
  std::uint64_t line = 0;
  std::vector<LogRecord> records;
  std::size_t next_record = 0;

  bool merged = false;
  /// Of the record that is ready, in a merged file.
  LogTime time;
  /// Added to relative times.
  std::optional<LogTime::duration> time_offset;
  bool torn = false;

  static bool later(const File* a, const File* b) {
    return std::tie(a->time, a->position) > std::tie(b->time, b->position);
  }
};

LogInput::LogInput(const std::vector<std::string>& paths) {
  std::set<std::filesystem::path> seen;
  for (const std::string& path : in_rotation_order(paths)) {
    std::error_code error;
    if (!seen.insert(std::filesystem::absolute(path, error).lexically_normal()).second) {
      throw std::invalid_argument(fmt::format("{} is given twice", path));
    }
    File& file = *files_.emplace_back(std::make_unique<File>(File{.path = path, .position = files_.size()}));
    if (const auto size = std::filesystem::file_size(path, error); !error && path != "-") file.size_bytes = size;
    file.reader = std::make_unique<LineReader>(path);
    file.name = file.reader->name();
    if (!advance(file)) {
      if (file.line == 0) log::warn("{} is empty", file.name);
      continue;
    }
    file.merged = file.records.front().time && !file.records.front().relative_time;
    if (file.size_bytes) file.reader.reset();
    schedule(file);
  }
}

LogInput::~LogInput() = default;

const LogRecord* LogInput::next() {
  if (current_ != nullptr && advance(*current_)) schedule(*current_);
  if (ready_.empty()) {
    current_ = nullptr;
    return nullptr;
  }
  std::ranges::pop_heap(ready_, File::later);
  current_ = ready_.back();
  ready_.pop_back();

  LogRecord& record = current_->records[current_->next_record++];
  if (record.time && record.relative_time) {
    if (!current_->time_offset) {
      const bool starts_again = *record.time < last_relative_time_;
      current_->time_offset = starts_again ? last_relative_time_.time_since_epoch() : LogTime::duration();
    }
    *record.time += *current_->time_offset;
    last_relative_time_ = *record.time;
  }
  return &record;
}

void LogInput::schedule(File& file) {
  if (file.merged) file.time = file.records[file.next_record].time.value_or(file.time);
  ready_.push_back(&file);
  std::ranges::push_heap(ready_, File::later);
}

bool LogInput::advance(File& file) {
  while (file.next_record == file.records.size()) {
    file.records.clear();
    file.next_record = 0;
    if (read_line(file)) continue;
    if (file.reader->cut_short() && !file.torn) {
      ++totals_.torn_files;
      log::warn("{}: the compressed data ends early, after line {}", file.name, file.line);
    }
    file.reader.reset();
    file.finished = true;
    return false;
  }
  return true;
}

bool LogInput::read_line(File& file) {
  if (!file.reader) file.reader = std::make_unique<LineReader>(file.path);
  std::optional<Line> line;
  try {
    // A file that was closed after its first record starts again from the top.
    do {
      line = file.reader->next();
    } while (line && line->number <= file.line);
  } catch (const DecodeError& error) {
    ++totals_.damaged_lines;
    file.torn = true;
    log::error("{}", error.what());
    return false;
  }
  if (!line) return false;

  const bool is_first = std::exchange(file.line, line->number) == 0;
  ++totals_.lines;
  try {
    if (line->too_long) throw DecodeError(fmt::format("longer than {} MiB", LineReader::default_max_line_bytes >> 20));
    decoder_.read(line->text, file.records);
  } catch (const UnknownLogVersion& error) {
    throw std::runtime_error(fmt::format("{}: {}", file.name, error.what()));
  } catch (const DecodeError& error) {
    if (is_first && is_of_a_trace(line->text)) {
      throw std::runtime_error(fmt::format(
          "{} is a trace of requests, not a log of cache events; run `kvatlas simulate --trace` on it", file.name));
    }
    file.torn = is_torn(*line);
    if (file.torn) {
      ++totals_.torn_files;
      log::warn("{}: line {}, the last, is torn and was left out", file.name, file.line);
    } else {
      report(file, error.what());
    }
  }
  return true;
}

void LogInput::report(const File& file, std::string_view why) {
  if (++totals_.damaged_lines <= max_reported_lines) log::error("{}: line {}: {}", file.name, file.line, why);
  if (totals_.damaged_lines == max_reported_lines + 1) log::error("further damaged lines are only counted");
}

void LogInput::reject(std::string_view why) { report(*current_, why); }

std::string LogInput::place() const {
  return current_ != nullptr ? fmt::format("{}:{}", current_->name, current_->line) : "the end";
}

std::optional<double> LogInput::progress() const {
  double done_bytes = 0;
  double all_bytes = 0;
  for (const auto& file : files_) {
    if (!file->size_bytes) return std::nullopt;
    const double share = file->finished ? 1 : file->reader ? file->reader->progress().value_or(0) : 0;
    done_bytes += share * static_cast<double>(*file->size_bytes);
    all_bytes += static_cast<double>(*file->size_bytes);
  }
  return all_bytes > 0 ? done_bytes / all_bytes : 1;
}

}  // namespace kvatlas::logs
