#include "net/client.hpp"

#include <fmt/core.h>

#include <cstring>

#include "client_connection.hpp"
#include "parser.hpp"

namespace kvatlas::http {
namespace {

constexpr std::size_t max_reply_head_bytes = 65536;

std::string request_head(const Url& url, const ClientRequest& request) {
  std::string head;
  head.reserve(512);
  head.append(request.method).append(" ").append(url.path).append(request.target);
  if (url.path.empty() && request.target.empty()) head += '/';
  head += " HTTP/1.1\r\n";
  append_header(head, "host", std::string_view(url.origin).substr(url.origin.find("//") + 2));
  for (const Header& header : request.headers) append_header(head, header.name, header.value);
  if (!request.body.empty() && find_header(request.headers, "content-type").empty()) {
    append_header(head, "content-type", json_type);
  }
  if (!request.body.empty() || request.method != "GET") {
    append_header(head, "content-length", std::to_string(request.body.size()));
  }
  head += "\r\n";
  return head;
}

/// Bytes that have been received and not yet consumed. Thousands of streams may each wait for one token, so the buffer
/// is large only while reads are. That size also bounds what a proxy holds for one slow client.
class Input {
 public:
  std::span<char> unread() { return {bytes_.get() + begin_, end_ - begin_}; }
  void consume(std::size_t size) { begin_ += size; }

  /// Room for the next read, behind what is unread.
  std::span<char> space() {
    const std::span<char> kept = unread();
    const std::size_t wanted = (last_read_ < small_bytes / 2 ? small_bytes : large_bytes) + kept.size();
    auto old = wanted == capacity_ ? nullptr : std::exchange(bytes_, std::make_unique_for_overwrite<char[]>(wanted));
    if (!kept.empty()) std::memmove(bytes_.get(), kept.data(), kept.size());
    capacity_ = wanted;
    begin_ = 0;
    end_ = kept.size();
    return {bytes_.get() + end_, capacity_ - end_};
  }
  void received(std::size_t size) { end_ += last_read_ = size; }

 private:
  static constexpr std::size_t small_bytes = 2048;
  static constexpr std::size_t large_bytes = 32768;

  std::unique_ptr<char[]> bytes_;
  std::size_t capacity_ = 0;
  std::size_t begin_ = 0;
  std::size_t end_ = 0;
  std::size_t last_read_ = 0;
};

}  // namespace

class Call::Impl {
 public:
  Impl(ConnectionPool& pool, const std::stop_token& stop)
      : pool_(pool), on_stop_(stop, [this] { abort("it was cancelled"); }) {}

  Task<> send(const Url& url, const ClientRequest& request) {
    origin_ = url.origin;
    const std::string text = request_head(url, request);
    if (abort_reason_.empty()) connection_ = pool_.take(url.origin);
    if (connection_) {
      co_await exchange_heads(text, request.body);
      if (head.status != 0) co_return;
      const bool harmless =
          request.method == "GET" || (error_ == asio::error::eof && connection_->closed_before_delivery());
      if (!harmless || !input_.unread().empty()) throw closed("before");
    }
    connection_ = std::make_unique<ClientConnection>(pool_);
    std::string failure;
    if (abort_reason_.empty()) failure = co_await connection_->connect(url);
    if (!abort_reason_.empty()) throw CallFailed(abort_reason_, true);
    if (!failure.empty()) throw CallFailed("cannot connect: " + failure, false);
    co_await exchange_heads(text, request.body);
    if (head.status == 0) throw closed("before");
  }

  Task<std::string_view> read() {
    std::string_view piece = take_piece();
    while (piece.empty() && !done) {
      input_.received(co_await connection_->read(input_.space(), error_));
      done = error_ == asio::error::eof && parser_.ends_at_close();
      if (error_ && !done) throw closed("during");
      if (!done) piece = take_piece();
    }
    co_return piece;
  }

  void abort(std::string reason) {
    if (abort_reason_.empty()) abort_reason_ = std::move(reason);
    if (connection_) connection_->close();
  }

  Head head;
  bool done = false;

 private:
  /// Leaves the head's status at 0 if the connection closes first.
  Task<> exchange_heads(std::string_view request_head, std::string_view body) {
    connection_->start_writing(request_head, body);
    std::string malformed;
    try {
      for (error_.clear(); !error_ && !take_head();)
        input_.received(co_await connection_->read(input_.space(), error_));
    } catch (const ParseError& error) {
      malformed = error.what();
    }
    const bool wrote_all = co_await connection_->stop_writing();
    reusable_ = wrote_all && head.keep_alive;
    if (!malformed.empty()) throw CallFailed("malformed HTTP reply: " + malformed, true);
  }

  /// Passes over interim replies, such as 100 Continue. False if more input is needed.
  bool take_head() {
    while (true) {
      const std::string_view text(input_.unread().data(), input_.unread().size());
      const std::size_t size = head_size(text);
      if (size == 0 && text.size() > max_reply_head_bytes) throw ParseError("its headers are too long");
      if (size == 0) return false;
      head_text_ = text.substr(0, size);
      input_.consume(size);
      Head parsed = parser_.parse_head(head_text_);
      if (parsed.status < 200) continue;
      head = std::move(parsed);
      return true;
    }
  }

  std::string_view take_piece() {
    Parser::Progress progress;
    try {
      progress = parser_.parse_body(input_.unread());
    } catch (const ParseError& error) {
      throw CallFailed(fmt::format("malformed HTTP reply: {}", error.what()), true);
    }
    input_.consume(progress.consumed);
    done = parser_.done();
    if (done && reusable_ && input_.unread().empty() && abort_reason_.empty())
      pool_.keep(origin_, std::move(connection_));
    return progress.payload;
  }

  CallFailed closed(std::string_view when) const {
    if (!abort_reason_.empty()) return {abort_reason_, true};
    const std::string cause = error_ == asio::error::eof ? "" : ": " + error_.message();
    return {fmt::format("the connection was closed {} the reply{}", when, cause), true};
  }

  ConnectionPool& pool_;
  std::string origin_;
  std::unique_ptr<ClientConnection> connection_;
  bool reusable_ = false;
  Input input_;
  Parser parser_{Parser::Kind::reply};
  std::string head_text_;
  /// Of the last read.
  ErrorCode error_;
  std::string abort_reason_;
  std::stop_callback<std::function<void()>> on_stop_;
};

Call::Call(Client& client, std::stop_token stop) : impl_(std::make_unique<Impl>(*client.pool_, stop)) {}
Call::~Call() = default;
Task<> Call::send(const Url& url, const ClientRequest& request) { return impl_->send(url, request); }
const Head& Call::head() const { return impl_->head; }
Task<std::string_view> Call::read() { return impl_->read(); }
bool Call::done() const { return impl_->done; }
void Call::abort(std::string reason) { impl_->abort(std::move(reason)); }

Client::Client(EventLoop& loop, ClientOptions options)
    : pool_(std::make_unique<ConnectionPool>(loop, std::move(options))) {}

Client::~Client() = default;

Task<Reply> Client::fetch(const Url& url, const ClientRequest& request, Duration timeout, std::stop_token stop) {
  const std::size_t max_bytes = pool_->options.max_reply_bytes;
  Reply reply;
  Call call(*this, std::move(stop));
  Timer limit(pool_->loop);
  limit.start(timeout, [&] {
    reply.timed_out = true;
    call.abort(fmt::format("no reply within {:g} s", to_seconds(timeout)));
  });
  try {
    co_await call.send(url, request);
    reply.body.reserve(std::min<std::uint64_t>(call.head().content_length.value_or(0), max_bytes) + json_padding);
    while (!call.done()) {
      reply.body += co_await call.read();
      if (reply.body.size() > max_bytes)
        throw CallFailed(fmt::format("the reply exceeds the limit of {} bytes", max_bytes), true);
    }
    reply.status = call.head().status;
    reply.timed_out = false;
    for (const Header& header : call.head().headers) reply.headers.emplace_back(header.name, header.value);
  } catch (const CallFailed& failure) {
    reply.failure = failure.what();
    reply.body.clear();
  }
  reply.body.reserve(reply.body.size() + json_padding);
  co_return reply;
}

}  // namespace kvatlas::http
