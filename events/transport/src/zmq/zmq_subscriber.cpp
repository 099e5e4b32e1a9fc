#include "transport/zmq/zmq_subscriber.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <map>
#include <optional>
#include <utility>

#include "base/decode_error.hpp"
#include "base/tcp.hpp"
#include "base/time.hpp"
#include "transport/zmq/zmq_endpoint.hpp"
#include "transport/zmq/zmtp_session.hpp"

namespace kvatlas {
namespace {

/// One turn reads this much at most, so that a flooding engine leaves time for the others. The rest waits in the kernel
/// and in the engine.
constexpr std::size_t max_turn_bytes = std::size_t{256} << 10;
constexpr auto greeting_timeout = std::chrono::seconds(5);

/// A descriptor that gets turns for as long as it is open.
class Watched {
 public:
  Watched(SocketTurns& turns, int opened, const std::function<void()>& turn) : descriptor(opened), turns_(turns) {
    try {
      turns_.add(descriptor, [turn] {
        turn();
        return false;
      });
    } catch (const std::system_error&) {
      close(descriptor);
      throw;
    }
  }
  ~Watched() {
    turns_.remove(descriptor);
    close(descriptor);
  }
  Watched(const Watched&) = delete;
  Watched& operator=(const Watched&) = delete;

  const int descriptor;

 private:
  SocketTurns& turns_;
};

}  // namespace

class ZmqSubscriber::Impl {
 public:
  Impl(std::string where, bool binds, SocketTurns& turns, Listener listener)
      : endpoint(std::move(where)), bind(binds), turns_(turns), listener_(std::move(listener)) {
    check_zmq_endpoint(endpoint, bind);
    if (bind) {
      acceptor_.emplace(turns_, listen_on(endpoint), [this] { accept_waiting(); });
    } else {
      dial();
    }
  }

  void watch() {
    if (std::exchange(is_starved_, false)) turns_.resume(acceptor_->descriptor);
    for (auto next = connections_.begin(); next != connections_.end();) {
      auto& [peer, connection] = *next++;
      if (connection.session.is_greeted()) continue;
      send_output(connection);
      if (Clock::now() - connection.opened > greeting_timeout) end(peer);
    }
    if (!bind && connections_.empty()) dial();
  }

  bool connected() const {
    return std::ranges::any_of(connections_, [](const auto& entry) { return entry.second.session.is_greeted(); });
  }

  const std::string endpoint;
  const bool bind;
  /// The last connection reached something other than a publisher.
  bool stranger = false;

 private:
  struct Connection {
    Connection(SocketTurns& turns, int descriptor, const std::function<void()>& turn)
        : socket(turns, descriptor, turn) {}

    Watched socket;
    ZmtpSession session;
    Time opened = Clock::now();
    bool was_accepted = false;
  };

  void dial() {
    if (!addresses_.valid()) addresses_ = addresses_to_dial(endpoint);
    if (addresses_.wait_for(Duration::zero()) != std::future_status::ready) return;
    const std::vector<SocketAddress> addresses = addresses_.get();
    if (addresses.empty()) return;
    const SocketAddress& address = addresses[failed_dials_ % addresses.size()];
    const int descriptor = socket(address.storage.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0) return;
    // A failure shows at the first read.
    [[maybe_unused]] const int result = connect(descriptor, address.get(), address.size);
    begin(descriptor);
  }

  void accept_waiting() {
    const int descriptor = accept4(acceptor_->descriptor, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (descriptor >= 0) return begin(descriptor);
    is_starved_ = errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM;
    if (is_starved_) turns_.pause(acceptor_->descriptor);
  }

  void begin(int descriptor) {
    tune_tcp(descriptor, {.idle_s = 5, .interval_s = 2, .probes = 5});
    const int peer = next_peer_ = (next_peer_ + 1) % std::numeric_limits<int>::max();
    send_output(connections_.try_emplace(peer, turns_, descriptor, [this, peer] { read(peer); }).first->second);
  }

  /// What a connection cannot take yet is tried again later. If it has failed, that shows at the next read.
  static void send_output(Connection& connection) {
    std::string& output = connection.session.output;
    const ssize_t sent =
        output.empty() ? 0 : send(connection.socket.descriptor, output.data(), output.size(), MSG_NOSIGNAL);
    if (sent <= 0) return;
    output.erase(0, static_cast<std::size_t>(sent));
    connection.was_accepted = true;
  }

  void read(int peer) {
    thread_local std::vector<char> buffer(max_turn_bytes);
    Connection& connection = connections_.at(peer);
    const ssize_t size = recv(connection.socket.descriptor, buffer.data(), buffer.size(), 0);
    if (size < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (size <= 0) return end(peer);
    connection.was_accepted = true;
    try {
      connection.session.receive({buffer.data(), static_cast<std::size_t>(size)}, [&](ZmqMessage message) {
        if (bind) message.peer = peer;
        listener_.message(message);
      });
    } catch (const DecodeError&) {
      listener_.end_of_turn();
      return end(peer);
    } catch (const std::exception&) {
      // The rest of the bytes are lost, so the stream cannot go on.
      end(peer);
      throw;
    }
    send_output(connection);
    listener_.end_of_turn();
  }

  void end(int peer) {
    const auto ended = connections_.extract(peer);
    const bool was_greeted = ended.mapped().session.is_greeted();
    stranger = !was_greeted && ended.mapped().was_accepted;
    failed_dials_ = was_greeted ? 0 : failed_dials_ + 1;
    if (was_greeted) listener_.lost(peer);
  }

  SocketTurns& turns_;
  const Listener listener_;
  std::optional<Watched> acceptor_;
  /// It has run out of descriptors or memory, so it accepts nothing until the next watch().
  bool is_starved_ = false;
  std::future<std::vector<SocketAddress>> addresses_;
  std::size_t failed_dials_ = 0;
  std::map<int, Connection> connections_;
  int next_peer_ = 0;
};

ZmqSubscriber::ZmqSubscriber(const std::string& endpoint, bool bind, SocketTurns& turns, Listener listener)
    : impl_(std::make_unique<Impl>(endpoint, bind, turns, std::move(listener))) {}

ZmqSubscriber::~ZmqSubscriber() = default;

void ZmqSubscriber::watch() { impl_->watch(); }

bool ZmqSubscriber::connected() const { return impl_->connected(); }

std::string ZmqSubscriber::problem() const {
  if (connected()) return {};
  if (impl_->bind) {
    return fmt::format("no engine has connected to {}; an engine whose endpoint has a * listens itself, so dial it",
                       impl_->endpoint);
  }
  if (impl_->stranger) {
    return fmt::format("{} is not a ZMQ publisher; give the engine's event port, not its HTTP or replay port",
                       impl_->endpoint);
  }
  return fmt::format(
      "nothing is listening at {}; check the engine's event port, and use bind if the engine's endpoint has no *, "
      "since it then dials",
      impl_->endpoint);
}

}  // namespace kvatlas
