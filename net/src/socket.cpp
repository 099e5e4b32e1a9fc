#include "net/socket.hpp"

#include <fmt/core.h>
#include <sys/resource.h>

#include <algorithm>

#include "asio.hpp"
#include "base/tcp.hpp"

namespace kvatlas::http {

void tune_socket(int descriptor) {
  tune_tcp(descriptor, {.idle_s = 30, .interval_s = 10, .probes = 3});
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
}

std::vector<std::string> resolve(const std::string& host) {
  asio::io_context context;
  ErrorCode error;
  std::vector<std::string> addresses;
  for (const auto& entry : tcp::resolver(context).resolve(host, "0", tcp::resolver::numeric_service, error)) {
    const std::string address = entry.endpoint().address().to_string();
    if (std::ranges::count(addresses, address) == 0) addresses.push_back(address);
  }
  if (!error || error == asio::error::host_not_found) return addresses;
  throw std::runtime_error(fmt::format("cannot resolve {}: {}", host, error.message()));
}

bool is_loopback(const std::string& host) {
  const auto addresses = resolve(host);
  return !addresses.empty() && std::ranges::all_of(addresses, [](const std::string& address) {
    return address.starts_with("127.") || address == "::1" || address.starts_with("::ffff:127.");
  });
}

void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace kvatlas::http
