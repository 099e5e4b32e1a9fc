// Sums finished requests up into latencies for each model and errors for each worker. It is thread-safe.
//
// The figures of a model or a worker are dropped once reports list it neither as present nor as having left, so the
// number of series follows the size of the fleet.
#pragma once

#include <mutex>

#include "routing/request_record.hpp"
#include "service/monitor/report.hpp"

namespace kvatlas {

class RequestStats {
 public:
  void add(const RequestRecord& record);

  /// Puts the figures into a report that already has its sources and departures.
  void fill(Report& report);

 private:
  /// A sum over the present minute and the five before it.
  template <typename T>
  class Recent {
   public:
    T& at(Time now) {
      auto& [minute, value] = slots_.at(minute_of(now) % slots_.size());
      if (minute < minute_of(now)) value = {};
      minute = std::max(minute, minute_of(now));
      return value;
    }

    T sum(Time now) const {
      T total{};
      for (const auto& [minute, value] : slots_) {
        if (minute + slots_.size() > minute_of(now)) total += value;
      }
      return total;
    }

   private:
    static std::size_t minute_of(Time time) { return time.time_since_epoch() / std::chrono::minutes(1); }

    std::array<std::pair<std::size_t, T>, 6> slots_{};
  };

  struct Model {
    RequestFigures total;
    Recent<RequestFigures> recent;
    Time last_time;
  };
  struct Worker {
    WorkerErrors errors;
    Recent<std::uint64_t> recent;
  };

  std::mutex mutex_;
  std::map<std::string, Model> models_;
  /// Requests that were refused before any worker was chosen. They have no model, since a client can name any.
  Recent<RequestFigures> unrouted_;
  std::map<SourceKey, Worker> workers_;
};

}  // namespace kvatlas
