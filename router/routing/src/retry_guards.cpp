#include "routing/retry_guards.hpp"

#include <algorithm>

namespace kvatlas {

void RetryBudget::on_request() {
  const std::lock_guard lock(mutex_);
  tokens_ = std::min(tokens_ + per_request, capacity);
}

bool RetryBudget::has_token(Time now) {
  const std::lock_guard lock(mutex_);
  const Time before = refilled_.value_or(now);
  refilled_ = std::max(before, now);
  // Time alone does not fill the bucket, or a quiet night would pay for a storm of retries in the morning.
  if (tokens_ < per_second) tokens_ = std::min(tokens_ + per_second * to_seconds(*refilled_ - before), per_second);
  return tokens_ >= 1;
}

void RetryBudget::spend() {
  const std::lock_guard lock(mutex_);
  tokens_ -= 1;
}

void CrashGuard::remember(std::uint64_t fingerprint, std::span<const Incident> incidents, Time now) {
  constexpr std::size_t max_incidents = 16;
  if (incidents.empty()) return;
  const std::lock_guard lock(mutex_);
  if (incidents_.size() >= capacity) {
    // Requests that merely fail must not push out those that crashed something.
    std::erase_if(incidents_, [&](const auto& entry) {
      return now - entry.second.back().time > memory ||
             std::ranges::none_of(entry.second, [&](const Incident& incident) {
               return health_.went_down_after(incident.server, incident.time);
             });
    });
  }
  if (incidents_.size() >= capacity) {
    incidents_.erase(
        std::ranges::min_element(incidents_, {}, [](const auto& entry) { return entry.second.back().time; }));
  }
  std::vector<Incident>& known = incidents_[fingerprint];
  known.insert(known.end(), incidents.begin(), incidents.end());
  if (known.size() > max_incidents) known.erase(known.begin(), known.end() - max_incidents);
}

void CrashGuard::forget(std::uint64_t fingerprint) {
  const std::lock_guard lock(mutex_);
  incidents_.erase(fingerprint);
}

std::size_t CrashGuard::crashes(std::uint64_t fingerprint, Time now) {
  const std::lock_guard lock(mutex_);
  const auto found = incidents_.find(fingerprint);
  if (found == incidents_.end()) return 0;
  std::set<const Server*> crashed;
  for (const Incident& incident : found->second) {
    if (now - incident.time < memory && health_.went_down_after(incident.server, incident.time))
      crashed.insert(incident.server.get());
  }
  return crashed.size();
}

}  // namespace kvatlas
