// Running totals of the requests for workers, whether they came through the proxy or the picker.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <map>

namespace kvatlas {

/// Stands for the status of a request whose client left before any reply.
inline constexpr int client_left_status = 499;

struct RequestCounts {
  std::uint64_t active_requests = 0;
  /// Requests that have ended, by status.
  std::map<int, std::uint64_t> replies;
  std::uint64_t retries = 0;
  /// Requests for which no worker was left.
  std::uint64_t unserved = 0;
  std::uint64_t hang_ups = 0;
  /// Replies that a worker broke off after their first byte.
  std::uint64_t broken_replies = 0;
};

/// It is thread-safe.
class RequestCounters {
 public:
  /// `status` is 0 if there was no reply.
  void count_reply(int status) {
    ++replies_[static_cast<std::size_t>(status == 0 ? client_left_status : status) % replies_.size()];
  }

  RequestCounts counts() const {
    RequestCounts counts{active_requests, {}, retries, unserved, hang_ups, broken_replies};
    for (std::size_t status = 0; status < replies_.size(); ++status) {
      if (const std::uint64_t count = replies_[status]) counts.replies[static_cast<int>(status)] = count;
    }
    return counts;
  }

  std::atomic<std::uint64_t> active_requests = 0;
  std::atomic<std::uint64_t> retries = 0;
  std::atomic<std::uint64_t> unserved = 0;
  std::atomic<std::uint64_t> hang_ups = 0;
  std::atomic<std::uint64_t> broken_replies = 0;

 private:
  std::array<std::atomic<std::uint64_t>, 1000> replies_{};
};

}  // namespace kvatlas
