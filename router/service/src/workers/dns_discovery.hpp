// Resolves a name again and again, such as that of a Kubernetes headless Service, on a thread of its own.
#pragma once

#include "base/periodic_task.hpp"

#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

namespace kvatlas {

class DnsDiscovery {
 public:
  /// Gets all the numeric addresses, sorted, after each answer. A name that does not exist has none. While the name
  /// service gives no answer it is not called, so the workers stay.
  using Listener = std::function<void(const std::vector<std::string>& addresses)>;

  /// Makes the first attempt itself, so that a new replica is not ready before it has looked for its workers.
  DnsDiscovery(std::string name, Duration interval, Listener listener);

  /// Why the last attempt found no address; empty if it found some.
  std::string problem() const;

 private:
  void look_up();

  std::string name_;
  Listener listener_;
  mutable std::mutex mutex_;
  std::string problem_;
  bool first_step_ = true;
  std::optional<PeriodicTask> task_;
};

}  // namespace kvatlas
