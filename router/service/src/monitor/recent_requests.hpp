// Writes each finished request to the request log, and remembers the latest ones for GET /requests. It is thread-safe.
//
// Failed requests are kept apart from the others, so that a busy router's successes do not push them out.
#pragma once

#include <deque>

#include "request_json.hpp"
#include "routing/select/keyed_hash.hpp"

namespace kvatlas {

class LineLog;

struct RequestSearch {
  /// Any part of the request's id.
  std::string request_id;
  bool failed_only = false;
};

class RecentRequests {
 public:
  /// `log` may be null, and must outlive this object. Without a `prefix_key`, records get no prefix hash.
  RecentRequests(LineLog* log, std::string_view prefix_key);

  void add(RequestRecord&& record);

  /// A JSON array of the last 100 matches, the latest to end first.
  std::string find(const RequestSearch& search) const;

 private:
  using Entry = std::shared_ptr<const FinishedRequest>;
  /// The oldest is first.
  struct Shelf {
    std::deque<Entry> entries;
    std::size_t bytes = 0;
  };

  LineLog* const log_;
  std::optional<KeyedHash> keyed_;
  mutable std::mutex mutex_;
  Shelf failed_;
  Shelf others_;
};

}  // namespace kvatlas
