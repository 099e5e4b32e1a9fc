#include "transport/zmq/replay_client.hpp"

#include <fmt/core.h>
#include <zmq.hpp>

#include <algorithm>
#include <array>

#include "base/address.hpp"
#include "events/engine/engine_stream.hpp"
#include "transport/zmq/zmq_endpoint.hpp"

namespace kvatlas {
namespace {

/// One read() takes this much at most, so that a long replay leaves time for other engines.
constexpr std::size_t max_turn_bytes = std::size_t{256} << 10;
constexpr std::size_t message_overhead_bytes = 512;
/// libzmq limits a queue only by count, so the count has to allow for the largest messages.
constexpr int max_queued_messages = 4;
constexpr int max_sockets = 1 << 16;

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

}  // namespace

class ZmqReplayClient::Impl {
  std::shared_ptr<zmq::context_t> context_ = shared_context();

 public:
  explicit Impl(const std::string& endpoint) {
    socket.set(zmq::sockopt::linger, 0);
    socket.set(zmq::sockopt::maxmsgsize, static_cast<std::int64_t>(max_zmq_frame_bytes));
    socket.set(zmq::sockopt::rcvhwm, max_queued_messages);
    // With IPv6 on, libzmq tries only a name's IPv6 address, and engines that bind * listen on IPv4 alone.
    socket.set(zmq::sockopt::ipv6, bracket_ipv6(endpoint).starts_with("tcp://["));
    socket.connect(endpoint);
  }

  /// Fills `frames`, and returns how many the message had, which may be more; 0 if none is waiting.
  std::size_t receive() {
    for (std::size_t count = 0;;) {
      zmq::message_t& frame = frames[std::min(count, frames.size() - 1)];
      if (!uninterrupted([&] { return socket.recv(frame, zmq::recv_flags::dontwait); })) return 0;
      ++count;
      if (!frame.more()) return count;
    }
  }

  ZmqMessage describe(std::size_t count) {
    if (count != 3 && count != 4) return {.fault = "a replayed message has neither three nor four frames"};
    ZmqMessage message;
    if (count == 4) message.topic = frames[1].to_string_view();
    message.read_batch(frames[count - 2].to_string_view(), frames[count - 1].to_string_view());
    if (message.fault.empty() && message.payload.empty()) message.sequence = EngineStream::end_of_replay;
    if (message.sequence == EngineStream::end_of_replay) busy = false;
    return message;
  }

  zmq::socket_t socket{*context_, zmq::socket_type::dealer};
  std::array<zmq::message_t, 4> frames;
  bool busy = false;
};

ZmqReplayClient::ZmqReplayClient(const std::string& endpoint) {
  try {
    impl_ = std::make_unique<Impl>(endpoint);
  } catch (const zmq::error_t& error) {
    throw std::runtime_error(fmt::format("cannot dial {}: {}", endpoint, error.what()));
  }
}

ZmqReplayClient::~ZmqReplayClient() = default;

void ZmqReplayClient::request(std::uint64_t first_sequence) {
  const std::uint64_t big_endian = __builtin_bswap64(first_sequence);
  // If it cannot be sent, the request times out like any other.
  zmq_send(impl_->socket.handle(), "", 0, ZMQ_DONTWAIT | ZMQ_SNDMORE);
  zmq_send(impl_->socket.handle(), &big_endian, sizeof big_endian, ZMQ_DONTWAIT);
  impl_->busy = true;
}

bool ZmqReplayClient::read(const ZmqHandler& handle) {
  for (std::size_t bytes = 0; bytes < max_turn_bytes;) {
    const std::size_t count = impl_->receive();
    if (count == 0) return false;
    const ZmqMessage message = impl_->describe(count);
    bytes += message.payload.size() + message_overhead_bytes;
    handle(message);
  }
  return true;
}

bool ZmqReplayClient::busy() const { return impl_->busy; }

int ZmqReplayClient::descriptor() const { return impl_->socket.get(zmq::sockopt::fd); }

}  // namespace kvatlas
