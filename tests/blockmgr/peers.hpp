// Engines that have peers, and a network between them that can go wrong.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <list>
#include <thread>
#include <utility>

#include "blockmgr/src/peer/fleet_key.hpp"
#include "tests/blockmgr/engine.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>

namespace kvatlas::test {

inline const std::string fleet_key(32, 'k');

inline TierOptions peer_tiers(std::uint32_t host_blocks = 16) {
  return {.host = {host_blocks}, .model = "m", .peers = {.listen = "127.0.0.1:0", .key = fleet_key}};
}

inline std::string address_of(const Engine& engine) { return engine.manager.peer_info().address; }

inline std::future<FetchResult> start_fetch(Engine& engine, FetchOrder order) {
  const auto result = std::make_shared<std::promise<FetchResult>>();
  engine.manager.fetch(std::move(order), [result](const FetchResult& ended) { result->set_value(ended); });
  return result->get_future();
}

inline FetchResult fetch(Engine& engine, std::string_view letters, std::vector<std::string> sources) {
  return start_fetch(engine, {chain(letters), std::move(sources), patience}).get();
}

/// Passes connections on to one source, and tampers with what comes back.
class Tamperer {
 public:
  enum class Fault : std::uint8_t { none, flip, cut, freeze };

  explicit Tamperer(const std::string& source) : listener_(socket(AF_INET, SOCK_STREAM, 0)) {
    sockaddr_in own = loopback(0);
    socklen_t size = sizeof own;
    if (bind(listener_, as_any(own), size) != 0 || listen(listener_, 64) != 0)
      throw std::runtime_error("cannot listen");
    getsockname(listener_, as_any(own), &size);
    port_ = ntohs(own.sin_port);
    lead_to(source);
    thread_ = std::jthread([this](const std::stop_token& stop) {
      while (!stop.stop_requested()) turn();
    });
  }

  ~Tamperer() {
    thread_ = {};
    for (Line& line : lines_) line.close();
    close(listener_);
  }

  void lead_to(const std::string& source) {
    const std::lock_guard guard(mutex_);
    source_ = key_.verify(source, 0);
  }

  /// Signed as the source's own.
  std::string address() const { return key_.sign({{"127.0.0.1", port_}, source_.epoch}); }

  /// The fault strikes after this many further bytes from the source. This also ends a freeze.
  void plan(Fault fault, std::size_t after_bytes = 0) {
    const std::lock_guard guard(mutex_);
    fault_ = fault;
    countdown_ = after_bytes;
    for (Line& line : lines_) line.is_frozen = false;
  }

  bool has_struck() const {
    const std::lock_guard guard(mutex_);
    return fault_ == Fault::none;
  }
  bool holds_nothing_back() const {
    const std::lock_guard guard(mutex_);
    return std::ranges::all_of(lines_, [](const Line& line) { return line.held.empty(); });
  }
  /// All that the source has sent since the last call.
  std::string take_traffic() {
    const std::lock_guard guard(mutex_);
    return std::exchange(traffic_, {});
  }

 private:
  struct Line {
    int client;
    int source;
    std::string held;
    bool is_frozen = false;

    void close() {
      ::close(std::exchange(client, -1));
      ::close(std::exchange(source, -1));
    }
  };

  static sockaddr_in loopback(std::uint16_t port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}}; }
  static sockaddr* as_any(sockaddr_in& address) { return reinterpret_cast<sockaddr*>(&address); }

  /// Nothing if the socket is closed.
  static std::optional<std::string> read_from(int socket) {
    std::string bytes(65536, '\0');
    const ssize_t count = recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (count == 0 || (count < 0 && errno != EAGAIN)) return std::nullopt;
    return bytes.substr(0, static_cast<std::size_t>(std::max<ssize_t>(count, 0)));
  }

  void turn() {
    std::vector<pollfd> sockets{{listener_, POLLIN, 0}};
    for (const Line& line : lines_) {
      if (!line.held.empty()) continue;
      sockets.insert(sockets.end(), {{line.client, POLLIN, 0}, {line.source, POLLIN, 0}});
    }
    poll(sockets.data(), sockets.size(), 1);
    const std::lock_guard guard(mutex_);
    if (sockets.front().revents != 0) accept_line();
    for (Line& line : lines_) {
      if (!line.is_frozen && !pass_on(line)) line.close();
    }
    lines_.remove_if([](const Line& line) { return line.client < 0; });
  }

  void accept_line() {
    Line& line = lines_.emplace_back(Line{accept(listener_, nullptr, nullptr), socket(AF_INET, SOCK_STREAM, 0)});
    const int on = 1;
    for (const int socket : {line.client, line.source}) setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    sockaddr_in source = loopback(source_.address.port);
    if (connect(line.source, as_any(source), sizeof source) != 0) line.close();
  }

  /// False if the line is to be closed.
  bool pass_on(Line& line) {
    const auto send_to = [](int socket, std::string_view bytes) {
      send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    };
    send_to(line.client, std::exchange(line.held, {}));
    const auto up = read_from(line.client);
    auto down = read_from(line.source);
    if (!up || !down) return false;
    send_to(line.source, *up);
    traffic_ += *down;

    const Fault fault = countdown_ < down->size() ? std::exchange(fault_, Fault::none) : Fault::none;
    if (fault == Fault::flip) (*down)[countdown_] ^= static_cast<char>(1 << countdown_ % 8);
    line.is_frozen = fault == Fault::freeze;
    if (line.is_frozen) line.held = down->substr(countdown_);
    if (line.is_frozen || fault == Fault::cut) down->resize(countdown_);
    countdown_ -= std::min(countdown_, down->size());
    send_to(line.client, *down);
    return fault != Fault::cut;
  }

  const blockmgr::peer::FleetKey key_{fleet_key};
  const int listener_;
  std::uint16_t port_ = 0;

  mutable std::mutex mutex_;
  blockmgr::peer::Endpoint source_;
  std::list<Line> lines_;
  Fault fault_ = Fault::none;
  std::size_t countdown_ = 0;
  std::string traffic_;
  std::jthread thread_;
};

}  // namespace kvatlas::test
