#include "transport/zmq/zmq_endpoint.hpp"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <netdb.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/executor.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t max_endpoint_bytes = 512;
constexpr std::size_t scheme_bytes = 6;
constexpr std::size_t lookup_threads = 4;
constexpr std::size_t max_waiting_lookups = 1 << 16;

struct TcpEndpoint {
  explicit TcpEndpoint(const std::string& endpoint) {
    const std::size_t colon = endpoint.rfind(':');
    // ZMQ allows an address to dial from before a semicolon. The kernel chooses that here.
    const std::size_t start = std::max(scheme_bytes, endpoint.rfind(';', colon) + 1);
    host = endpoint.substr(start, colon - start);
    port = endpoint.substr(colon + 1);
    std::erase_if(host, [](char letter) { return letter == '[' || letter == ']'; });
  }

  std::vector<SocketAddress> resolve(int flags) const {
    const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    std::vector<SocketAddress> addresses;
    if (getaddrinfo(host.c_str(), port.c_str(), &hints, &found) != 0) return addresses;
    for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
      std::memcpy(&addresses.emplace_back(SocketAddress{.size = each->ai_addrlen}).storage, each->ai_addr,
                  each->ai_addrlen);
    }
    freeaddrinfo(found);
    // Engines that bind * listen on IPv4 alone.
    std::ranges::stable_partition(addresses,
                                  [](const SocketAddress& each) { return each.storage.ss_family == AF_INET; });
    return addresses;
  }

  std::string host;
  std::string port;
};

/// A path that starts with @ is one of Linux's abstract names.
SocketAddress ipc_address(const std::string& endpoint) {
  SocketAddress address;
  auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
  local.sun_family = AF_UNIX;
  address.size = offsetof(sockaddr_un, sun_path) + endpoint.copy(local.sun_path, sizeof local.sun_path, scheme_bytes);
  if (local.sun_path[0] == '@') local.sun_path[0] = 0;
  return address;
}

/// The IPv4 address of the network interface with this name, or else the name.
std::string address_of_interface(const std::string& name) {
  std::array<char, NI_MAXHOST> text{};
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return name;
  for (const ifaddrs* each = all; each != nullptr && text.front() == 0; each = each->ifa_next) {
    if (name != each->ifa_name || each->ifa_addr == nullptr || each->ifa_addr->sa_family != AF_INET) continue;
    getnameinfo(each->ifa_addr, sizeof(sockaddr_in), text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  }
  freeifaddrs(all);
  return text.front() == 0 ? name : text.data();
}

std::vector<SocketAddress> addresses_to_bind(const std::string& endpoint) {
  if (endpoint.starts_with("ipc://")) return {ipc_address(endpoint)};
  TcpEndpoint tcp(endpoint);
  tcp.host = tcp.host == "*" ? "0.0.0.0" : address_of_interface(tcp.host);
  return tcp.resolve(AI_NUMERICHOST);
}

}  // namespace

void check_zmq_endpoint(const std::string& endpoint, bool bind) {
  const auto refuse = [&](std::string_view why) {
    throw std::invalid_argument(fmt::format("the ZMQ endpoint '{}' {}", endpoint, why));
  };
  if (endpoint.size() > max_endpoint_bytes) {
    throw std::invalid_argument(fmt::format("a ZMQ endpoint may have {} bytes at most", max_endpoint_bytes));
  }
  const auto is_odd = [](char letter) { return letter < ' ' || letter > '~'; };
  if (std::any_of(endpoint.begin(), endpoint.end(), is_odd))
    throw std::invalid_argument("a ZMQ endpoint must be printable ASCII");
  if (endpoint.starts_with("ipc://") && endpoint.size() > scheme_bytes) {
    if (endpoint.size() - scheme_bytes >= sizeof(sockaddr_un::sun_path)) refuse("has too long a path");
    // Binding deletes whatever is at the path.
    struct stat file{};
    if (bind && lstat(endpoint.c_str() + scheme_bytes, &file) == 0 && !S_ISSOCK(file.st_mode)) {
      refuse("names a file that is not a socket");
    }
    return;
  }
  const std::size_t colon = endpoint.rfind(':');
  if (!endpoint.starts_with("tcp://") || colon <= scheme_bytes)
    refuse("is not of the form tcp://HOST:PORT or ipc://PATH");
  std::uint16_t port = 0;
  const char* const end = endpoint.data() + endpoint.size();
  if (std::from_chars(endpoint.data() + colon + 1, end, port).ptr != end || port == 0)
    refuse("needs a port from 1 to 65535");
  if (!bind && endpoint[scheme_bytes] == '*')
    refuse("cannot be dialled; name the engine's host, or listen there with bind");
}

std::future<std::vector<SocketAddress>> addresses_to_dial(const std::string& endpoint) {
  const auto found = std::make_shared<std::promise<std::vector<SocketAddress>>>();
  auto result = found->get_future();
  auto known = endpoint.starts_with("ipc://") ? std::vector{ipc_address(endpoint)}
                                              : TcpEndpoint(endpoint).resolve(AI_NUMERICHOST);
  // It is never destroyed, so that a name service that does not answer cannot hold up the process's exit.
  static auto* const lookups = new Executor("kvatlas-lookup", lookup_threads, max_waiting_lookups);
  if (!known.empty() || !lookups->post([=] { found->set_value(TcpEndpoint(endpoint).resolve(0)); })) {
    found->set_value(std::move(known));
  }
  return result;
}

int listen_on(const std::string& endpoint) {
  const auto refuse = [&](std::string_view why) {
    return std::runtime_error(fmt::format("cannot listen on {}: {}", endpoint, why));
  };
  const std::vector<SocketAddress> addresses = addresses_to_bind(endpoint);
  if (addresses.empty()) throw refuse("its host is not *, an address or a network interface");
  const SocketAddress& address = addresses.front();
  if (address.storage.ss_family == AF_UNIX) unlink(reinterpret_cast<const sockaddr_un&>(address.storage).sun_path);
  const int listener = socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  const int on = 1;
  const int off = 0;
  if (listener < 0) throw refuse(std::strerror(errno));
  setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off);
  if (bind(listener, address.get(), address.size) == 0 && listen(listener, SOMAXCONN) == 0) return listener;
  const int error = errno;
  close(listener);
  throw refuse(std::strerror(error));
}

}  // namespace kvatlas
