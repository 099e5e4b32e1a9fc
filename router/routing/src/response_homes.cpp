#include "routing/response_homes.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t max_id_bytes = 256;

}  // namespace

void ResponseHomes::remember(std::string_view reply_start, const SourceKey& source) {
  constexpr std::string_view key = "\"id\":";
  const std::size_t place = reply_start.find(key);
  if (place == std::string_view::npos) return;
  const std::size_t open = reply_start.find('"', place + key.size());
  const std::size_t close = reply_start.find('"', open + 1);
  if (open == std::string_view::npos || close == std::string_view::npos) return;
  remember_id(reply_start.substr(open + 1, close - open - 1), source);
}

void ResponseHomes::remember_id(std::string_view given, const SourceKey& source) {
  if (given.size() >= max_id_bytes) return;
  std::string id(given);

  const std::lock_guard lock(mutex_);
  if (!homes_.insert_or_assign(id, source).second) return;
  order_.push_back(std::move(id));
  if (order_.size() <= capacity) return;
  homes_.erase(order_.front());
  order_.pop_front();
}

std::optional<SourceKey> ResponseHomes::find(std::string_view id) const {
  if (id.empty()) return std::nullopt;
  const std::lock_guard lock(mutex_);
  const auto place = homes_.find(std::string(id));
  return place == homes_.end() ? std::nullopt : std::optional(place->second);
}

}  // namespace kvatlas
