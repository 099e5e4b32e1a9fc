#include "transport/zmq/zmq_socket.hpp"

#include <fmt/core.h>
#include <sys/stat.h>
#include <zmq.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <set>
#include <thread>

#include "base/address.hpp"
#include "events/engine/engine_stream.hpp"
#include "events/engine/msgpack_reader.hpp"

namespace kvatlas {
namespace {

/// One read() takes this much at most, so that a flooding engine leaves time for the others.
constexpr std::size_t max_turn_bytes = std::size_t{256} << 10;
constexpr std::size_t message_overhead_bytes = 512;
/// libzmq limits a queue only by count, so the count has to allow for the largest messages. The kernel's buffers, which
/// do count bytes, absorb a burst of small ones, and an engine keeps another 100,000 by default.
constexpr int max_queued_messages = max_zmq_queued_bytes / max_zmq_frame_bytes;
constexpr int max_sockets = 1 << 16;
constexpr std::size_t max_endpoint_bytes = 512;

std::shared_ptr<zmq::context_t> shared_context() {
  static const auto context = std::make_shared<zmq::context_t>(1, max_sockets);
  return context;
}

// Calls `action` again when a signal interrupts it.
template <typename Action>
auto uninterrupted(Action action) {
  for (;;) {
    try {
      return action();
    } catch (const zmq::error_t& error) {
      if (error.num() != EINTR) throw;
    }
  }
}

class Socket {
 public:
  Socket(zmq::socket_type type, const std::string& endpoint) : raw(*context_, type) {
    raw.set(zmq::sockopt::linger, 0);
    raw.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(max_zmq_frame_bytes));
    raw.set(zmq::sockopt::rcvhwm, max_queued_messages);
    // With IPv6 on, libzmq tries only a name's IPv6 address, and engines that bind * listen on IPv4 alone.
    raw.set(zmq::sockopt::ipv6, bracket_ipv6(endpoint).starts_with("tcp://["));
    // An idle engine sends nothing, so only probes show that its host is gone.
    raw.set(zmq::sockopt::tcp_keepalive, 1);
    raw.set(zmq::sockopt::tcp_keepalive_idle, 5);
    raw.set(zmq::sockopt::tcp_keepalive_intvl, 2);
    raw.set(zmq::sockopt::tcp_keepalive_cnt, 5);
  }

  /// Fills `frames`, and returns how many the message had, which may be more; 0 if none is waiting.
  std::size_t receive() {
    for (std::size_t count = 0;;) {
      zmq::message_t& frame = frames[std::min(count, frames.size() - 1)];
      if (!uninterrupted([&] { return raw.recv(frame, zmq::recv_flags::dontwait); })) return 0;
      ++count;
      if (!frame.more()) return count;
    }
  }

  /// `describe` gets the number of frames and fills in the message.
  template <typename Describe>
  bool read(Describe describe, const ZmqHandler& handle) {
    for (std::size_t bytes = 0; bytes < max_turn_bytes;) {
      const std::size_t count = receive();
      if (count == 0) return false;
      const ZmqMessage message = describe(count);
      bytes += message.payload.size() + message_overhead_bytes;
      handle(message);
    }
    return true;
  }

  /// The sequence number and the payload are the last two frames in every layout.
  void read_batch(std::size_t count, ZmqMessage& message) const {
    const std::string_view sequence = frames[count - 2].to_string_view();
    if (sequence.size() != sizeof message.sequence) {
      message.fault = "a message's sequence number is not 8 bytes long";
      return;
    }
    message.sequence = MsgpackReader(sequence).big_endian<std::uint64_t>();
    message.payload = frames[count - 1].to_string_view();
  }

 private:
  std::shared_ptr<zmq::context_t> context_ = shared_context();

 public:
  zmq::socket_t raw;
  std::array<zmq::message_t, 4> frames;
};

// Makes a socket's parts, and puts libzmq's errors into words.
template <typename Impl, typename... Arguments>
std::unique_ptr<Impl> open(const std::string& endpoint, bool bind, Arguments... arguments) {
  check_zmq_endpoint(endpoint, bind);
  try {
    return std::make_unique<Impl>(endpoint, arguments...);
  } catch (const zmq::error_t& error) {
    const std::string text = fmt::format("cannot {} {}: {}", bind ? "listen on" : "dial", endpoint, error.what());
    if (error.num() == EINVAL || error.num() == ENAMETOOLONG) throw std::invalid_argument(text);
    throw std::runtime_error(text);
  }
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
  constexpr std::size_t scheme_bytes = 6;
  if (endpoint.starts_with("ipc://") && endpoint.size() > scheme_bytes) {
    // libzmq deletes whatever is at the path that it binds.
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

class ZmqSubscriber::Impl {
 public:
  Impl(std::string where, bool binds) : endpoint(std::move(where)), bind(binds) {
    static std::atomic<std::uint64_t> monitors{0};
    const std::string name = fmt::format("inproc://kvatlas-monitor-{}", monitors++);
    constexpr int events =
        ZMQ_EVENT_CONNECTED | ZMQ_EVENT_ACCEPTED | ZMQ_EVENT_HANDSHAKE_SUCCEEDED | ZMQ_EVENT_DISCONNECTED;
    if (zmq_socket_monitor(socket.raw.handle(), name.c_str(), events) != 0) throw zmq::error_t();
    try {
      // libzmq's thread would block on a full monitor.
      monitor_.raw.set(zmq::sockopt::rcvhwm, 0);
      monitor_.raw.connect(name);
      socket.raw.set(zmq::sockopt::subscribe, "");
      bind ? listen() : socket.raw.connect(endpoint);
    } catch (...) {
      stop_monitor();
      throw;
    }
  }
  ~Impl() { stop_monitor(); }

  void watch(const std::function<void(int)>& lost) {
    while (monitor_.receive() != 0) {
      std::uint16_t event = 0;
      std::int32_t peer = 0;
      std::memcpy(&event, monitor_.frames[0].data(), sizeof event);
      std::memcpy(&peer, monitor_.frames[0].data<char>() + sizeof event, sizeof peer);
      if (event == ZMQ_EVENT_HANDSHAKE_SUCCEEDED) {
        greeted = true;
        stranger = false;
      } else if (event != ZMQ_EVENT_DISCONNECTED) {
        peers.insert(peer);
      } else {
        peers.erase(peer);
        stranger = !greeted;
        if (greeted && lost) lost(peer);
        if (peers.empty()) greeted = false;
      }
    }
    if (greeted || bind) dialled_ = Clock::now();
    // libzmq does not dial again after a protocol error, such as a frame that is too large.
    if (Clock::now() - dialled_ > std::chrono::seconds(5)) {
      dialled_ = Clock::now();
      stranger = stranger || !peers.empty();
      peers.clear();
      zmq_disconnect(socket.raw.handle(), endpoint.c_str());
      zmq_connect(socket.raw.handle(), endpoint.c_str());
    }
  }

  const std::string endpoint;
  const bool bind;
  Socket socket{zmq::socket_type::sub, endpoint};
  std::set<int> peers;
  /// One of the peers has finished ZMQ's handshake.
  bool greeted = false;
  /// The last peer did not.
  bool stranger = false;

 private:
  // A socket that we have just closed gives up its port in the background.
  void listen() {
    for (int attempts = 20; zmq_bind(socket.raw.handle(), endpoint.c_str()) != 0;) {
      if (zmq_errno() != EADDRINUSE || --attempts == 0) throw zmq::error_t();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  void stop_monitor() { zmq_socket_monitor(socket.raw.handle(), nullptr, 0); }

  Socket monitor_{zmq::socket_type::pair, ""};
  Clock::time_point dialled_ = Clock::now();
};

ZmqSubscriber::ZmqSubscriber(const std::string& endpoint, bool bind) : impl_(open<Impl>(endpoint, bind, bind)) {}
ZmqSubscriber::~ZmqSubscriber() = default;

bool ZmqSubscriber::read(const ZmqHandler& handle) {
  Socket& socket = impl_->socket;
  const auto describe = [&](std::size_t count) {
    ZmqMessage message;
    message.topic = socket.frames[0].to_string_view();
    if (count != 3) {
      message.fault = "a message is not the three frames of a batch: topic, sequence number and payload";
      return message;
    }
    socket.read_batch(count, message);
    if (impl_->bind) message.peer = zmq_msg_get(socket.frames[0].handle(), ZMQ_SRCFD);
    return message;
  };
  return socket.read(describe, handle);
}

void ZmqSubscriber::watch(const std::function<void(int)>& lost) { impl_->watch(lost); }
bool ZmqSubscriber::connected() const { return impl_->greeted; }
int ZmqSubscriber::descriptor() const { return impl_->socket.raw.get(zmq::sockopt::fd); }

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

class ZmqReplayClient::Impl {
 public:
  explicit Impl(const std::string& endpoint) : socket(zmq::socket_type::dealer, endpoint) {
    socket.raw.connect(endpoint);
  }

  Socket socket;
  bool busy = false;
};

ZmqReplayClient::ZmqReplayClient(const std::string& endpoint) : impl_(open<Impl>(endpoint, false)) {}
ZmqReplayClient::~ZmqReplayClient() = default;

void ZmqReplayClient::request(std::uint64_t first_sequence) {
  const std::uint64_t big_endian = __builtin_bswap64(first_sequence);
  // If it cannot be sent, the request times out like any other.
  zmq_send(impl_->socket.raw.handle(), "", 0, ZMQ_DONTWAIT | ZMQ_SNDMORE);
  zmq_send(impl_->socket.raw.handle(), &big_endian, sizeof big_endian, ZMQ_DONTWAIT);
  impl_->busy = true;
}

bool ZmqReplayClient::read(const ZmqHandler& handle) {
  const auto describe = [&](std::size_t count) {
    ZmqMessage message;
    if (count != 3 && count != 4) {
      message.fault = "a replayed message has neither three nor four frames";
      return message;
    }
    if (count == 4) message.topic = impl_->socket.frames[1].to_string_view();
    impl_->socket.read_batch(count, message);
    if (message.fault.empty() && message.payload.empty()) message.sequence = EngineStream::end_of_replay;
    if (message.sequence == EngineStream::end_of_replay) impl_->busy = false;
    return message;
  };
  return impl_->socket.read(describe, handle);
}

bool ZmqReplayClient::busy() const { return impl_->busy; }
int ZmqReplayClient::descriptor() const { return impl_->socket.raw.get(zmq::sockopt::fd); }

}  // namespace kvatlas
