#include "net/socket.hpp"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <system_error>

namespace kvatlas::http {
namespace {

struct Lookup {
  Lookup(const std::string& host, std::uint16_t port, int flags) {
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    hints.ai_flags = flags | AI_NUMERICSERV;
    error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first);
  }
  ~Lookup() {
    if (error == 0) freeaddrinfo(first);
  }
  Lookup(const Lookup&) = delete;
  Lookup& operator=(const Lookup&) = delete;

  addrinfo* first = nullptr;
  int error;
};

void set_option(int fd, int level, int option, int value) { setsockopt(fd, level, option, &value, sizeof value); }

/// Accepted sockets inherit these options from their listener.
int open_socket(int family) {
  const int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (fd < 0) return fd;
  set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
  // A peer whose machine has vanished is noticed within a minute, even while nothing is sent.
  set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 30);
  set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 10);
  set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 3);
  return fd;
}

int close_keeping_errno(int fd) {
  const int error = errno;
  close(fd);
  errno = error;
  return -1;
}

}  // namespace

std::string error_text(int error_number) { return std::generic_category().message(error_number); }

bool is_numeric_address(const std::string& host) { return Lookup(host, 0, AI_NUMERICHOST).error == 0; }

std::vector<std::string> resolve(const std::string& host) {
  const Lookup lookup(host, 0, 0);
  if (lookup.error == EAI_NONAME || lookup.error == EAI_NODATA) return {};
  if (lookup.error != 0) {
    throw std::runtime_error(fmt::format("cannot resolve {}: {}", host, gai_strerror(lookup.error)));
  }
  std::vector<std::string> addresses;
  for (const addrinfo* entry = lookup.first; entry != nullptr; entry = entry->ai_next) {
    char text[NI_MAXHOST];
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, text, sizeof text, nullptr, 0, NI_NUMERICHOST) == 0 &&
        std::find(addresses.begin(), addresses.end(), text) == addresses.end()) {
      addresses.emplace_back(text);
    }
  }
  return addresses;
}

bool is_loopback(const std::string& host) {
  const auto addresses = resolve(host);
  return !addresses.empty() && std::all_of(addresses.begin(), addresses.end(), [](const std::string& address) {
    return address.starts_with("127.") || address == "::1" || address.starts_with("::ffff:127.");
  });
}

int listen_on(HostPort& address) {
  const Lookup lookup(address.host, address.port, 0);
  if (lookup.error != 0) {
    throw std::runtime_error(fmt::format("cannot listen on {}: {}", address.text(), gai_strerror(lookup.error)));
  }
  // For a name with both kinds of address, such as localhost, clients most often try IPv4.
  const addrinfo* chosen = lookup.first;
  while (chosen->ai_family != AF_INET && chosen->ai_next != nullptr) chosen = chosen->ai_next;
  const int fd = open_socket(chosen->ai_family);
  if (fd >= 0) set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
  if (fd < 0 || bind(fd, chosen->ai_addr, chosen->ai_addrlen) != 0 || listen(fd, 8192) != 0) {
    if (fd >= 0) close_keeping_errno(fd);
    const std::string reason = error_text(errno);
    throw std::runtime_error(fmt::format("cannot listen on {}: {}", address.text(), reason));
  }
  // The port lies at the same place in both kinds of address.
  sockaddr_in6 bound{};
  socklen_t size = sizeof bound;
  getsockname(fd, reinterpret_cast<sockaddr*>(&bound), &size);
  address.port = ntohs(bound.sin6_port);
  return fd;
}

int start_connecting(const HostPort& address) {
  const Lookup lookup(address.host, address.port, AI_NUMERICHOST);
  if (lookup.error != 0) {
    errno = EINVAL;
    return -1;
  }
  const int fd = open_socket(lookup.first->ai_family);
  if (fd < 0 || connect(fd, lookup.first->ai_addr, lookup.first->ai_addrlen) == 0 || errno == EINPROGRESS) return fd;
  return close_keeping_errno(fd);
}

void raise_file_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 1 << 20));
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace kvatlas::http
