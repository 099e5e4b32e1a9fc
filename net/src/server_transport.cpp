// How the bytes of a ServerConnection cross its socket, with or without TLS.
#include <boost/asio/post.hpp>

#include "base/request_error.hpp"
#include "server_connection.hpp"

namespace kvatlas::http {
namespace {

/// The connections of a loop share it. Whatever is read into it goes to a TlsSession at once.
std::span<char> encrypted_buffer() {
  thread_local std::vector<char> buffer(16384);
  return buffer;
}

}  // namespace

/// Returns 0 if it was woken, the connection has ended, or TLS needs more. In the middle of a request an end is an
/// error.
Task<std::size_t> ServerConnection::receive(std::span<char> space) {
  ErrorCode error;
  std::size_t size = 0;
  if (tls_) {
    size = receive_encrypted(space, error);
    // A client that does not take its part of the handshake gets no further.
    if (!output_.empty()) co_await flush();
    if (error == asio::error::would_block) {
      co_await socket_.async_wait(Socket::wait_read, into(error));
    } else {
      // A fast sender never has to be waited for, and the loop's other connections need their turn.
      co_await asio::post(socket_.get_executor(), asio::use_awaitable_t<LoopExecutor>());
    }
  } else {
    size = co_await socket_.async_read_some(asio::buffer(space.data(), space.size()), into(error));
  }
  if (error && error != asio::error::operation_aborted) close();
  if (phase_ == Phase::reading && timed_out_) throw RequestError(408, "the request arrived too slowly");
  if (phase_ == Phase::reading && !socket_.is_open()) throw RequestError(400, "the request is incomplete");
  co_return size;
}

/// It does not wait, and reads the socket at most once.
std::size_t ServerConnection::receive_encrypted(std::span<char> space, ErrorCode& error) {
  if (!tls_->has_input() && !tls_->has_ended()) {
    const std::span<char> buffer = encrypted_buffer();
    const std::string_view bytes(buffer.data(), socket_.read_some(asio::buffer(buffer.data(), buffer.size()), error));
    if (error) return 0;
    if (!std::exchange(has_greeted_, true) && !TlsSession::is_greeting(bytes)) {
      // The client is told its mistake in words that it can read.
      tls_.reset();
      return bytes.copy(space.data(), space.size());
    }
    tls_->receive(bytes);
  }
  const std::size_t size = tls_->read(space);
  send_as_is({tls_->take_output()});
  if (size == 0 && tls_->has_ended()) error = asio::error::eof;
  return size;
}

bool ServerConnection::has_input() const {
  ErrorCode ignored;
  return socket_.available(ignored) > 0 || (tls_ && tls_->has_input());
}

std::stop_token ServerConnection::hang_up() {
  if (!turn_.hang_up.stop_possible()) {
    turn_.hang_up = std::stop_source();
    turn_.watcher = std::make_shared<ServerConnection*>(this);
    tls_ ? look_for_goodbye() : watch_for_hang_up();
  }
  return turn_.hang_up.get_token();
}

// A client sends nothing while it waits, so a read ends only if it leaves. (One that pipelines a request is not watched
// any further. If it leaves, the next write fails.)
void ServerConnection::watch_for_hang_up() {
  thread_local char ignored_byte;
  const auto on_input = [watcher = std::weak_ptr(turn_.watcher)](ErrorCode error, std::size_t) {
    const auto self = watcher.lock();
    if (!self || error == asio::error::operation_aborted) return;
    ServerConnection& connection = **self;
    if (error) {
      connection.turn_.hang_up.request_stop();
    } else if (connection.tls_) {
      connection.look_for_goodbye();
    }
  };
  socket_.async_receive(asio::buffer(&ignored_byte, 1), Socket::message_peek, on_input);
}

/// With TLS, a client leaves by sending a message, which only decrypting tells from a request.
void ServerConnection::look_for_goodbye() {
  ErrorCode error;
  char byte = 0;
  if (receive_encrypted({&byte, 1}, error) > 0) return input_.push_back(byte);
  if (!error || error == asio::error::would_block) return watch_for_hang_up();
  turn_.hang_up.request_stop();
}

bool ServerConnection::send(const Parts& parts) {
  if (!tls_) return send_as_is(parts);
  // Each write becomes at least one record.
  std::string joined;
  for (const std::string_view part : parts) joined += part;
  tls_->write(joined);
  return send_as_is({tls_->take_output()});
}

/// The socket nearly always has room. Writing directly saves each streamed token a trip through the event loop.
bool ServerConnection::send_as_is(const Parts& parts) {
  std::size_t sent = 0;
  if (output_.empty()) {
    std::array<asio::const_buffer, 4> buffers;
    std::ranges::transform(parts, buffers.begin(), [](std::string_view part) { return asio::buffer(part); });
    ErrorCode error;
    // For a streamed token, joining the parts costs less than having the kernel gather them.
    std::array<char, 1024> joined;
    sent = asio::buffer_size(buffers) > joined.size()
               ? socket_.write_some(buffers, error)
               : socket_.write_some(asio::buffer(joined, asio::buffer_copy(asio::buffer(joined), buffers)), error);
    if (error && error != asio::error::would_block) {
      close();
      return false;
    }
    if (sent == asio::buffer_size(buffers)) return true;
    deadline_ = Clock::now() + limits().client_timeout;
  }
  for (const std::string_view part : parts) {
    const std::size_t skipped = std::min(sent, part.size());
    output_ += part.substr(skipped);
    sent -= skipped;
  }
  return false;
}

Task<bool> ServerConnection::flush() {
  ErrorCode error;
  // The bytes are read only in the direct write, since more may be added to them during the wait.
  for (std::size_t sent = 0; sent < output_.size() && !error;) {
    co_await socket_.async_wait(Socket::wait_write, into(error));
    if (!error) sent += socket_.write_some(asio::buffer(output_) + sent, error);
    if (!error) deadline_ = Clock::now() + limits().client_timeout;
    if (error == asio::error::would_block) error.clear();
  }
  std::string().swap(output_);
  if (error) close();
  co_return socket_.is_open();
}

Task<> ServerConnection::say_goodbye() {
  tls_->say_goodbye();
  if (!send_as_is({tls_->take_output()})) co_await flush();
}

}  // namespace kvatlas::http
