// The fleet forgets a model when its last worker leaves. A client that was just using that model should get 503, which
// it retries, and not the 404 of a misspelt name. This remembers the models that make the difference.
#pragma once

#include <map>
#include <mutex>

#include "base/time.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {

/// The models that requests were routed to lately. Thread-safe.
class RecentModels {
 public:
  static constexpr Duration memory = std::chrono::hours(1);
  static constexpr std::size_t capacity = 4096;

  void note(std::string_view model, std::string_view routing_group, Time now) {
    const std::uint64_t key = key_of(model, routing_group);
    const std::lock_guard lock(mutex_);
    if (const auto found = last_routed_.find(key); found != last_routed_.end()) {
      found->second = now;
      return;
    }
    std::erase_if(last_routed_, [&](const auto& entry) { return now - entry.second >= memory; });
    if (last_routed_.size() < capacity) last_routed_.emplace(key, now);
  }

  bool contains(std::string_view model, std::string_view routing_group, Time now) const {
    const std::uint64_t key = key_of(model, routing_group);
    const std::lock_guard lock(mutex_);
    const auto found = last_routed_.find(key);
    return found != last_routed_.end() && now - found->second < memory;
  }

 private:
  static std::uint64_t key_of(std::string_view model, std::string_view routing_group) {
    return hash_bytes(model, hash_bytes(routing_group));
  }

  mutable std::mutex mutex_;
  std::map<std::uint64_t, Time> last_routed_;
};

}  // namespace kvatlas
