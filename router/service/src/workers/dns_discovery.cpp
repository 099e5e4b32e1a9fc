#include "dns_discovery.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "net/socket.hpp"

namespace kvatlas {

DnsDiscovery::DnsDiscovery(std::string name, Duration interval, Listener listener)
    : name_(std::move(name)), listener_(std::move(listener)) {
  look_up();
  task_.emplace("kvatlas-dns", interval, [this] {
    if (!std::exchange(first_step_, false)) look_up();
  });
}

std::string DnsDiscovery::problem() const {
  const std::lock_guard lock(mutex_);
  return problem_;
}

void DnsDiscovery::look_up() {
  std::string problem;
  try {
    std::vector<std::string> addresses = http::resolve(name_);
    std::ranges::sort(addresses);
    if (addresses.empty()) problem = fmt::format("the name {} has no address", name_);
    listener_(addresses);
  } catch (const std::exception& error) {
    problem = error.what();
  }
  const std::lock_guard lock(mutex_);
  if (!problem.empty() && problem != problem_) log::warn("discovering workers: {}", problem);
  problem_ = std::move(problem);
}

}  // namespace kvatlas
