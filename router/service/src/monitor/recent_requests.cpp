#include "recent_requests.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/line_log.hpp"

namespace kvatlas {
namespace {

/// For each of the two shelves. It holds about 10,000 ordinary records.
constexpr std::size_t max_shelf_bytes = 8 << 20;
constexpr std::size_t max_matches = 100;
/// As in the decision log, so that the two can be joined by the id.
constexpr std::size_t max_id_bytes = 256;
constexpr std::size_t max_text_bytes = 512;

void shorten(std::string& text, std::size_t most) {
  if (text.size() <= most) return;
  text.resize(most);
  text.shrink_to_fit();
}

std::size_t text_bytes(const SourceKey& key) { return key.model.size() + key.routing_group.size() + key.worker.size(); }

std::size_t size_bytes(const RequestRecord& record) {
  std::size_t bytes = sizeof(FinishedRequest) + record.request_id.size() + record.path.size() + record.error.size();
  if (record.source) bytes += text_bytes(*record.source);
  if (record.hit.passed_over) bytes += text_bytes(record.hit.passed_over->source);
  for (const FailedAttempt& attempt : record.failed_attempts) {
    bytes += sizeof attempt + text_bytes(attempt.source) + attempt.failure.text.size();
  }
  return bytes;
}

}  // namespace

RecentRequests::RecentRequests(LineLog* log, std::string_view prefix_key) : log_(log) {
  if (!prefix_key.empty()) keyed_.emplace(prefix_key);
}

void RecentRequests::add(RequestRecord&& record) {
  shorten(record.request_id, max_id_bytes);
  shorten(record.path, max_text_bytes);
  shorten(record.error, max_text_bytes);
  for (FailedAttempt& attempt : record.failed_attempts) shorten(attempt.failure.text, max_text_bytes);

  auto request = std::make_shared<FinishedRequest>();
  request->time_ms = (unix_time() - record.total) / std::chrono::milliseconds(1);
  if (const auto& prefix = record.hit.known_prefix; prefix && keyed_) {
    request->prefix_hash = fmt::format("{}:{:014x}", prefix->blocks, (*keyed_)(prefix->digest));
  }
  request->record = std::move(record);
  if (log_ != nullptr) {
    std::string line;
    line.reserve(1024);
    append_request_json(line, *request, Audience::file);
    log_->write(line += '\n');
  }

  const std::lock_guard lock(mutex_);
  Shelf& shelf = has_failed(request->record) ? failed_ : others_;
  shelf.bytes += size_bytes(request->record);
  shelf.entries.push_back(std::move(request));
  for (; shelf.bytes > max_shelf_bytes; shelf.entries.pop_front())
    shelf.bytes -= size_bytes(shelf.entries.front()->record);
}

std::string RecentRequests::find(const RequestSearch& search) const {
  std::vector<Entry> matches;
  const auto look_through = [&](const Shelf& shelf) {
    const std::size_t limit = matches.size() + max_matches;
    const std::lock_guard lock(mutex_);
    for (auto entry = shelf.entries.rbegin(); entry != shelf.entries.rend() && matches.size() < limit; ++entry) {
      if ((*entry)->record.request_id.find(search.request_id) != std::string::npos) matches.push_back(*entry);
    }
  };
  look_through(failed_);
  if (!search.failed_only) look_through(others_);
  std::ranges::sort(matches, std::greater{},
                    [](const Entry& entry) { return entry->record.arrived + entry->record.total; });
  matches.resize(std::min(matches.size(), max_matches));

  std::string json = "[";
  for (const Entry& entry : matches) {
    if (json.size() > 1) json += ',';
    append_request_json(json, *entry, Audience::administrator);
  }
  return json + ']';
}

}  // namespace kvatlas
