#include "server_connection.hpp"

#include "base/log.hpp"
#include "net/socket.hpp"
#include "server_exchange.hpp"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace kvatlas::http {
namespace {

using namespace std::chrono_literals;

/// The first read is small, so that the rest of a large body goes straight to its place.
constexpr std::size_t head_read_bytes = 4096;
constexpr std::size_t bulk_read_bytes = 32768;
/// Pipelined requests are read this far ahead.
constexpr std::size_t max_read_ahead_bytes = 16384;
constexpr std::size_t min_bytes_per_second = 65536;
constexpr Duration linger_time = 5s;

}  // namespace

ServerConnection::ServerConnection(ServerShard& shard, int fd, bool admitted)
    : shard_(shard),
      watch_(shard.loop, [this](unsigned ready) { on_ready(ready); }),
      later_(shard.loop),
      admitted_(admitted),
      deadline_(shard.loop.now() + (admitted ? shard.options.limits.client_timeout : linger_time)) {
  watch_.open(fd);
  update_interest();
}

ServerConnection::~ServerConnection() {
  watch_.close();
  try {
    if (exchange_) exchange_->notify_hang_up();
  } catch (const std::exception& error) {
    log::error("cleaning up after a client failed: {}", error.what());
  }
  shard_.counters->connections.fetch_sub(1);
}

void ServerConnection::close() {
  if (state_ == State::closed) return;
  state_ = State::closed;
  watch_.close();
  later_.start(0s, [this] { shard_.connections.extract(this); });
}

void ServerConnection::close_if_idle() {
  if (state_ == State::idle) on_ready(Watch::readable);
  if (state_ == State::idle || state_ == State::lingering) close();
}

void ServerConnection::enforce_deadline() {
  if (shard_.loop.now() < deadline_ || state_ == State::closed) return;
  if (state_ == State::reading_head || state_ == State::reading_body) {
    ++shard_.counters->slow_clients;
    refuse(408, "the request arrived too slowly");
  } else if (!output_.empty()) {
    ++shard_.counters->slow_clients;
    close();
  } else if (state_ != State::serving) {
    close();
  }
}

void ServerConnection::on_ready(unsigned ready) {
  try {
    if (ready & Watch::writable) flush();
    if (ready & Watch::peer_closed) close();
    if ((ready & Watch::readable) && state_ != State::closed) receive();
  } catch (...) {
    close();
    throw;
  }
}

void ServerConnection::update_interest() {
  unsigned interest = output_.empty() ? Watch::none : Watch::writable;
  if (state_ != State::flushing) {
    const bool far_ahead = state_ == State::serving && input_.size() >= max_read_ahead_bytes;
    interest |= far_ahead ? Watch::peer_closed : Watch::readable;
  }
  watch_.want(interest);
}

std::size_t ServerConnection::receive_into(std::span<char> space) {
  const ssize_t size = recv(watch_.fd(), space.data(), space.size(), 0);
  if (size > 0) return static_cast<std::size_t>(size);
  if (size == 0 || !would_block()) close();
  return 0;
}

void ServerConnection::receive() {
  if (state_ == State::flushing) return;
  const auto reads_in_place = [&] { return state_ == State::reading_body && !exchange_->chunked_request_; };
  if (!reads_in_place()) {
    char buffer[bulk_read_bytes];
    const bool bulk = state_ == State::reading_body || state_ == State::lingering;
    const std::size_t size = receive_into({buffer, bulk ? bulk_read_bytes : head_read_bytes});
    if (size == 0 || state_ == State::lingering) return;
    input_.append(buffer, size);
    consume_input();
    if (size < head_read_bytes || !reads_in_place()) return;
  }
  const std::size_t size = receive_into(exchange_->body_space());
  if (size > 0 && count_body_bytes(size)) consume_input();
}

void ServerConnection::consume_input() {
  consuming_ = true;
  try {
    for (bool progress = true; progress;) {
      const bool awaits_head = state_ == State::idle || state_ == State::reading_head;
      progress = awaits_head ? consume_head() : state_ == State::reading_body && consume_body();
    }
  } catch (const ParseError& error) {
    refuse(400, fmt::format("malformed HTTP request: {}", error.what()));
  }
  consuming_ = false;
  if (input_.empty() && input_.capacity() > 2 * head_read_bytes) input_.shrink_to_fit();
  update_interest();
}

bool ServerConnection::consume_head() {
  const ServerLimits& limits = shard_.options.limits;
  if (state_ == State::idle) {
    input_.erase(0, input_.find_first_not_of("\r\n"));
    if (input_.empty()) return false;
    state_ = State::reading_head;
    searched_ = 0;
    if (admitted_) deadline_ = shard_.loop.now() + limits.client_timeout;
    if (input_.front() < 'A' || input_.front() > 'z') throw ParseError("this port speaks plain HTTP/1.1");
  }
  const std::size_t size = head_size(input_, std::exchange(searched_, input_.size()));
  if ((size == 0 ? input_.size() : size) > limits.max_head_bytes) {
    refuse(431, fmt::format("the request's headers exceed the limit of {} bytes", limits.max_head_bytes));
    return false;
  }
  if (size == 0) return false;

  exchange_ = std::make_shared<ServerExchange>(*this);
  const Head head = exchange_->read_head(std::string_view(input_).substr(0, size), parser_);
  input_.erase(0, size);
  const std::uint64_t length = head.content_length.value_or(0);
  state_ = State::reading_body;
  keep_alive_ = head.keep_alive;
  body_pending_ = head.chunked || length > 0;
  if (!admitted_) {
    refuse(503, fmt::format("the server has reached its limit of {} connections", limits.max_connections));
  } else if (length > limits.max_body_bytes) {
    refuse_large_body();
  } else if (shard_.options.screen) {
    call([this] { shard_.options.screen(*exchange_); });
  }
  if (state_ != State::reading_body || !body_pending_) return true;
  if (!head.chunked) exchange_->reserve_body(length);
  if (input_.empty() && head.http_1_1 && equal_ignoring_case(exchange_->request_.header("expect"), "100-continue")) {
    send({"HTTP/1.1 100 Continue\r\n\r\n"});
  }
  return true;
}

bool ServerConnection::consume_body() {
  ServerExchange& exchange = *exchange_;
  Parser::Progress progress;
  if (exchange.chunked_request_) {
    progress = parser_.parse_body(input_);
    const std::size_t needed = exchange.body_size_ + progress.payload.size();
    if (needed > shard_.options.limits.max_body_bytes) {
      refuse_large_body();
      return false;
    }
    if (needed > exchange.body_capacity_) exchange.reserve_body(2 * needed);
  } else {
    progress.payload = std::string_view(input_).substr(0, exchange.body_space().size());
    progress.consumed = progress.payload.size();
  }
  if (!progress.payload.empty()) {
    std::memcpy(exchange.body_space().data(), progress.payload.data(), progress.payload.size());
    if (!count_body_bytes(progress.payload.size())) return false;
  }
  input_.erase(0, progress.consumed);
  if (exchange.chunked_request_ ? !parser_.done() : !exchange.body_space().empty()) return false;
  dispatch();
  return true;
}

bool ServerConnection::count_body_bytes(std::size_t size) {
  exchange_->body_size_ += size;
  deadline_ += Duration(1s) * static_cast<std::int64_t>(size) / std::int64_t{min_bytes_per_second};
  const std::size_t limit = shard_.options.limits.max_buffered_bytes;
  if (shard_.counters->buffered_bytes.fetch_add(size, std::memory_order_relaxed) + size <= limit) return true;
  refuse(503, fmt::format("the requests in flight exceed the limit of {} buffered bytes; try again", limit));
  return false;
}

void ServerConnection::dispatch() {
  exchange_->seal_body();
  body_pending_ = false;
  state_ = State::serving;
  call([this] { shard_.handler(std::shared_ptr<Exchange>(exchange_)); });
}

void ServerConnection::call(const std::function<void()>& handler) {
  const auto exchange = exchange_;
  try {
    handler();
  } catch (const std::exception& error) {
    log::error("{} {} failed: {}", exchange->request_.method, exchange->request_.path, error.what());
    if (exchange->status() == 0) exchange->reply_error(500, fmt::format("internal error: {}", error.what()));
    exchange->abort();
  }
}

void ServerConnection::refuse(int status, std::string_view message) {
  if (admitted_ && status != 408) ++shard_.counters->refused_requests;
  if (!exchange_) exchange_ = std::make_shared<ServerExchange>(*this);
  body_pending_ = true;
  const auto exchange = exchange_;
  const Header retry[] = {{"retry-after", "1"}};
  exchange->reply_error(status, message, {retry, status == 503 ? 1U : 0U});
}

void ServerConnection::refuse_large_body() {
  refuse(413, fmt::format("the request's body exceeds the limit of {} bytes", shard_.options.limits.max_body_bytes));
}

bool ServerConnection::send(std::initializer_list<std::string_view> parts) {
  std::size_t sent = 0;
  if (output_.empty()) {
    std::array<iovec, 4> pieces;
    msghdr message{};
    message.msg_iov = pieces.data();
    std::size_t total = 0;
    for (const std::string_view part : parts) {
      if (!part.empty()) pieces[message.msg_iovlen++] = {const_cast<char*>(part.data()), part.size()};
      total += part.size();
    }
    const ssize_t result = total == 0 ? 0 : sendmsg(watch_.fd(), &message, MSG_NOSIGNAL);
    if (result < 0 && !would_block()) {
      close();
      return false;
    }
    sent = static_cast<std::size_t>(std::max<ssize_t>(result, 0));
    if (sent == total) return true;
    deadline_ = shard_.loop.now() + shard_.options.limits.client_timeout;
  }
  for (const std::string_view part : parts) {
    const std::size_t skipped = std::min(sent, part.size());
    output_ += part.substr(skipped);
    sent -= skipped;
  }
  update_interest();
  return false;
}

void ServerConnection::flush() {
  if (output_.empty()) return;
  const ssize_t sent = ::send(watch_.fd(), output_.data() + output_sent_, output_.size() - output_sent_, MSG_NOSIGNAL);
  if (sent < 0) {
    if (!would_block()) close();
    return;
  }
  deadline_ = shard_.loop.now() + shard_.options.limits.client_timeout;
  output_sent_ += static_cast<std::size_t>(sent);
  if (output_sent_ < output_.size()) return;
  std::string().swap(output_);
  output_sent_ = 0;
  if (state_ == State::flushing) return await_next_request();
  update_interest();
  // A copy, since the callback may replace itself.
  if (state_ == State::serving && exchange_->on_writable_) Task(exchange_->on_writable_)();
}

void ServerConnection::on_reply_ended() {
  exchange_.reset();
  if (output_.empty()) return await_next_request();
  state_ = State::flushing;
  update_interest();
}

void ServerConnection::await_next_request() {
  if (keeps_alive()) {
    state_ = State::idle;
    deadline_ = shard_.loop.now() + shard_.options.limits.idle_timeout;
    if (!input_.empty() && !consuming_) later_.start(0s, [this] { consume_input(); });
  } else if (body_pending_ || !input_.empty()) {
    state_ = State::lingering;
    deadline_ = shard_.loop.now() + linger_time;
    std::string().swap(input_);
    shutdown(watch_.fd(), SHUT_WR);
  } else {
    return close();
  }
  update_interest();
}

}  // namespace kvatlas::http
