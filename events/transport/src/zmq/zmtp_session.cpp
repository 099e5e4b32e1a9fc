#include "transport/zmq/zmtp_session.hpp"

#include <algorithm>
#include <array>
#include <optional>

#include "base/decode_error.hpp"
#include "events/engine/msgpack_reader.hpp"

namespace kvatlas {
namespace {

using namespace std::string_view_literals;

/// The signature, version 3.0 and the mechanism. Zeros fill it up.
constexpr std::string_view greeting_start = "\xff\0\0\0\0\0\0\0\x01\x7f\x03\0NULL"sv;
constexpr std::size_t greeting_bytes = 64;
constexpr std::size_t version_at = 10;
constexpr std::size_t mechanism_at = 12;
constexpr std::string_view ready_command = "\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03SUB"sv;
constexpr std::string_view subscription_to_all = "\0\x01\x01"sv;

constexpr std::uint8_t has_more = 1;
constexpr std::uint8_t is_long = 2;
constexpr std::uint8_t is_command = 4;

/// A batch has three frames, and only its payload is large.
constexpr std::size_t max_frames = 64;
constexpr std::size_t max_small_bytes = 65536;
constexpr std::size_t max_ping_context_bytes = 16;

struct Frame {
  std::uint8_t flags;
  std::string_view body;
};

/// Takes a frame off `rest` if all of it is there.
std::optional<Frame> take_frame(std::string_view& rest, std::size_t max_bytes) {
  if (rest.empty()) return std::nullopt;
  const auto flags = static_cast<std::uint8_t>(rest.front());
  const std::size_t head_bytes = (flags & is_long) != 0 ? 9 : 2;
  if (rest.size() < head_bytes) return std::nullopt;
  MsgpackReader length(rest.substr(1));
  const std::uint64_t size = head_bytes == 2 ? length.big_endian<std::uint8_t>() : length.big_endian<std::uint64_t>();
  if (size > max_bytes) throw DecodeError("a ZMQ frame is too large");
  if (rest.size() - head_bytes < size) return std::nullopt;
  const Frame frame{flags, rest.substr(head_bytes, size)};
  rest.remove_prefix(head_bytes + size);
  return frame;
}

bool is_from_publisher(std::string_view ready) {
  // A property is its name and its value, each after its length.
  return ready.find("\x0bSocket-Type\0\0\0\x03PUB"sv) != std::string_view::npos ||
         ready.find("\x0bSocket-Type\0\0\0\x04XPUB"sv) != std::string_view::npos;
}

}  // namespace

ZmtpSession::ZmtpSession() : output(greeting_start) { output.resize(greeting_bytes); }

void ZmtpSession::receive(std::string_view bytes, const ZmqHandler& handle) {
  const bool continues = !partial_.empty();
  std::string_view rest = continues ? partial_.append(bytes) : bytes;
  while (const std::size_t used = stage_ == Stage::greeting ? take_greeting(rest) : take_frames(rest, handle)) {
    rest.remove_prefix(used);
  }
  // The swap frees the room of a large message.
  if (!continues || rest.size() < partial_.size()) std::string(rest).swap(partial_);
}

std::size_t ZmtpSession::take_greeting(std::string_view bytes) {
  if (!bytes.empty() && bytes.front() != greeting_start.front()) throw DecodeError("the peer does not speak ZMQ");
  if (bytes.size() < greeting_bytes) return 0;
  if (bytes[version_at] < greeting_start[version_at] || !bytes.substr(mechanism_at).starts_with("NULL\0"sv)) {
    throw DecodeError("the peer wants another version of ZMQ's protocol, or a key");
  }
  output += ready_command;
  stage_ = Stage::ready;
  return greeting_bytes;
}

void ZmtpSession::take_command(std::string_view body) {
  if (stage_ == Stage::ready) {
    if (!body.starts_with("\x05READY") || !is_from_publisher(body)) throw DecodeError("the peer is no ZMQ publisher");
    output += subscription_to_all;
    stage_ = Stage::messages;
  } else if (constexpr std::size_t context_at = 7; body.starts_with("\x04PING") && output.empty()) {
    const std::string_view context = body.substr(std::min(context_at, body.size()), max_ping_context_bytes);
    constexpr std::string_view pong = "\x04PONG";
    output.append({is_command, static_cast<char>(pong.size() + context.size())}).append(pong).append(context);
  }
}

std::size_t ZmtpSession::take_frames(std::string_view bytes, const ZmqHandler& handle) {
  std::array<std::string_view, 3> bodies;
  std::size_t count = 0;
  std::size_t room = max_small_bytes + (is_greeted() ? max_zmq_frame_bytes : 0);
  std::string_view rest = bytes;
  for (bool more = true; more; ++count) {
    const std::optional<Frame> frame = take_frame(rest, std::min(room, max_zmq_frame_bytes));
    if (!frame) return 0;
    if (count == 0 && (frame->flags & is_command) != 0) {
      take_command(frame->body);
      return bytes.size() - rest.size();
    }
    if (!is_greeted() || count == max_frames) throw DecodeError("the peer does not keep to ZMQ's protocol");
    if (count < bodies.size()) bodies[count] = frame->body;
    room -= frame->body.size();
    more = (frame->flags & has_more) != 0;
  }
  ZmqMessage message{.topic = bodies[0]};
  if (count == bodies.size()) {
    message.read_batch(bodies[1], bodies[2]);
  } else {
    message.fault = "a message is not the three frames of a batch: topic, sequence number and payload";
  }
  handle(message);
  return bytes.size() - rest.size();
}

}  // namespace kvatlas
