// An engine keeps the responses of /v1/responses in its own memory, so a request that names one must go there.
#pragma once

#include <kvatlas/events/source.hpp>

#include <deque>
#include <mutex>
#include <optional>
#include <unordered_map>

namespace kvatlas {

/// Thread-safe. The oldest entries make room for new ones.
class ResponseHomes {
 public:
  static constexpr std::size_t capacity = 100'000;

  /// `reply_start` is the first piece of a reply, whole or streamed, which holds the response's id.
  void remember(std::string_view reply_start, const SourceKey& source);
  void remember_id(std::string_view id, const SourceKey& source);
  std::optional<SourceKey> find(std::string_view id) const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::string, SourceKey> homes_;
  std::deque<std::string> order_;
};

}  // namespace kvatlas
