#include "server_connection.hpp"

#include <fmt/core.h>

#include <cstring>

#include "base/log.hpp"
#include "base/request_error.hpp"

namespace kvatlas::http {
namespace {

using namespace std::chrono_literals;

/// The first read is small, so that the rest of a large body goes straight to its place.
constexpr std::size_t head_read_bytes = 4096;
constexpr std::size_t bulk_read_bytes = 32768;
constexpr std::int64_t min_bytes_per_second = 65536;
constexpr Duration linger_time = 5s;

}  // namespace

ServerConnection::ServerConnection(ServerShard& shard, Socket socket, bool admitted)
    : shard_(shard),
      socket_(std::move(socket)),
      admitted_(admitted),
      deadline_(Clock::now() + (admitted ? limits().client_timeout : linger_time)) {
  ErrorCode ignored;
  socket_.non_blocking(true, ignored);
  if (shard_.options.tls) tls_.emplace(*shard_.options.tls->current());
  shard_.connections.insert(this);
}

ServerConnection::~ServerConnection() {
  release_body();
  shard_.connections.erase(this);
  --shard_.counters.connections;
}

Task<> ServerConnection::serve() {
  while (true) {
    const bool has_request = co_await await_request();
    if (!has_request && tls_) co_await say_goodbye();
    if (!has_request) break;
    co_await serve_request();
    release_body();
    if (!turn_.ended) break;
    if (!output_.empty()) co_await flush();
    if (!turn_.keep_alive) {
      if (tls_) co_await say_goodbye();
      if (turn_.unread || !input_.empty()) co_await linger();
      break;
    }
    turn_ = Turn();
    idle_since_ = Clock::now();
    deadline_ = idle_since_ + limits().idle_timeout;
  }
}

Task<bool> ServerConnection::await_request() {
  phase_ = Phase::idle;
  while (socket_.is_open()) {
    input_.erase(0, input_.find_first_not_of("\r\n"));
    if (!input_.empty()) co_return true;
    if ((shard_.draining || giving_way_) && !has_input()) break;
    if (input_.capacity() > 2 * head_read_bytes) input_.shrink_to_fit();
    co_await receive_input(head_read_bytes);
  }
  co_return false;
}

Task<> ServerConnection::serve_request() {
  try {
    phase_ = Phase::reading;
    co_await read_head();
    if (shard_.options.screen) shard_.options.screen(*this);
    if (turn_.status == 0 && turn_.unread) co_await read_body();
    phase_ = Phase::serving;
    if (turn_.status == 0) co_await shard_.handler(*this);
  } catch (const ParseError& error) {
    refuse(400, fmt::format("malformed HTTP request: {}", error.what()));
  } catch (const RequestError& error) {
    refuse(error.status(), error.what());
  } catch (const std::exception& error) {
    log::error("{} {} failed: {}", turn_.request.method, turn_.request.path, error.what());
    refuse(500, fmt::format("internal error: {}", error.what()));
  }
  phase_ = Phase::serving;
  if (ErrorCode ignored; std::exchange(turn_.watcher, nullptr)) socket_.cancel(ignored);
}

void ServerConnection::refuse(int status, std::string_view message) {
  if (turn_.status != 0 || !socket_.is_open()) return;
  if (phase_ == Phase::reading && admitted_ && status != 408) ++shard_.counters.refused_requests;
  reply_refusal(status, message);
}

Task<> ServerConnection::read_head() {
  if (admitted_) deadline_ = Clock::now() + limits().client_timeout;
  if (shard_.options.tls && !tls_) throw ParseError("this port speaks HTTPS");
  if (input_.front() < 'A' || input_.front() > 'z') throw ParseError("this port speaks plain HTTP/1.1");
  std::size_t size = head_size(input_);
  while (size == 0 && input_.size() <= limits().max_head_bytes) {
    const std::size_t searched = input_.size();
    co_await receive_input(head_read_bytes);
    size = head_size(input_, searched);
  }
  limits().check_head(size == 0 ? input_.size() : size);

  turn_.head_text.assign(input_, 0, size);
  input_.erase(0, size);
  Head& head = turn_.head = parser_.parse_head(turn_.head_text);
  turn_.omit_body = head.method == "HEAD";
  turn_.request = Request::from(turn_.omit_body ? "GET" : head.method, head.target, std::move(head.headers));
  turn_.request.has_certificate = tls_ && tls_->has_client_certificate();
  if (!admitted_) {
    throw RequestError(503,
                       fmt::format("the server has reached its limit of {} connections", limits().max_connections));
  }
  limits().check_body(head.content_length.value_or(0));
  turn_.unread = head.chunked || head.content_length > 0U;
}

Task<> ServerConnection::read_body() {
  const Head& head = turn_.head;
  if (input_.empty() && head.http_1_1 && equal_ignoring_case(turn_.request.header("expect"), "100-continue")) {
    send({"HTTP/1.1 100 Continue\r\n\r\n"});
  }
  if (head.chunked) {
    resize_body(0);
    for (std::size_t capacity = 0; !parser_.done();) {
      const Parser::Progress progress = parser_.parse_body(input_);
      const std::size_t needed = turn_.body_size + progress.payload.size();
      limits().check_body(needed);
      if (needed > capacity) resize_body(capacity = 2 * needed);
      count_body_bytes(progress.payload.copy(turn_.body.get() + turn_.body_size, progress.payload.size()));
      input_.erase(0, progress.consumed);
      if (!parser_.done()) co_await receive_input(bulk_read_bytes);
    }
  } else {
    const std::size_t length = *head.content_length;
    resize_body(length);
    count_body_bytes(input_.copy(turn_.body.get(), length));
    input_.erase(0, turn_.body_size);
    while (turn_.body_size < length) {
      const std::span<char> space(turn_.body.get() + turn_.body_size, length - turn_.body_size);
      count_body_bytes(co_await receive(space));
    }
  }
  std::memset(turn_.body.get() + turn_.body_size, 0, json_padding);
  turn_.request.body = {turn_.body.get(), turn_.body_size};
  turn_.unread = false;
}

void ServerConnection::resize_body(std::size_t capacity) {
  // Pages count as memory only once they are written, so a client cannot take any by announcing a length.
  char* old = turn_.body.release();
  char* grown = static_cast<char*>(std::realloc(old, capacity + json_padding));
  turn_.body.reset(grown == nullptr ? old : grown);
  if (grown == nullptr) throw std::bad_alloc();
}

void ServerConnection::count_body_bytes(std::size_t size) {
  turn_.body_size += size;
  // Bytes earn time, but it cannot be saved up. Otherwise a large upload could stop short and keep its memory for
  // minutes.
  const Duration earned = Duration(1s) * static_cast<std::int64_t>(size) / min_bytes_per_second;
  deadline_ = std::min(deadline_ + earned, Clock::now() + limits().client_timeout);
  memory_.add_received(size);
}

void ServerConnection::release_body() {
  memory_.release();
  turn_.body_size = 0;
  turn_.body.reset();
  if (!turn_.ended) input_.shrink_to_fit();
  turn_.request.body = Request().body;
}

/// Closing with input unread would reset the connection, and the client could lose the reply. So it is discarded first.
Task<> ServerConnection::linger() {
  phase_ = Phase::lingering;
  deadline_ = Clock::now() + linger_time;
  ErrorCode ignored;
  socket_.shutdown(Socket::shutdown_send, ignored);
  while (socket_.is_open() && !shard_.draining) {
    input_.clear();
    co_await receive_input(bulk_read_bytes);
  }
}

Task<> ServerConnection::receive_input(std::size_t most) {
  const std::size_t before = input_.size();
  input_.resize(before + most);
  const std::span<char> space(input_.data() + before, most);
  input_.resize(before + co_await receive(space));
}

void ServerConnection::enforce_deadline(Time now) {
  if (now < deadline_ || !socket_.is_open() || (phase_ == Phase::serving && output_.empty())) return;
  if (phase_ == Phase::reading || phase_ == Phase::serving) shard_.counters.slow_clients += !timed_out_;
  if (phase_ != Phase::reading) return close();
  timed_out_ = true;
  ErrorCode ignored;
  socket_.cancel(ignored);
}

void ServerConnection::wake_if_idle() {
  if (ErrorCode ignored; phase_ == Phase::idle || phase_ == Phase::lingering) socket_.cancel(ignored);
}

std::optional<Time> ServerConnection::idle_since() const {
  return phase_ == Phase::idle && admitted_ && !giving_way_ ? std::optional(idle_since_) : std::nullopt;
}

void ServerConnection::give_way() {
  giving_way_ = true;
  wake_if_idle();
}

void ServerConnection::close() {
  ErrorCode ignored;
  socket_.close(ignored);
  turn_.hang_up.request_stop();
}

}  // namespace kvatlas::http
