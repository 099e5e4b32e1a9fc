#include "net/client.hpp"

#include <fmt/core.h>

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

}  // namespace

class Call::Impl final : ClientConnection::Reader {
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
      if (!harmless || !unread_.empty()) throw closed("before");
    }
    connection_ = std::make_unique<ClientConnection>(pool_);
    std::string failure;
    if (abort_reason_.empty()) failure = co_await connection_->connect(url);
    if (!abort_reason_.empty()) throw CallFailed(abort_reason_, Mishap::timed_out);
    if (!failure.empty()) throw CallFailed("cannot connect: " + failure, Mishap::unreachable);
    co_await exchange_heads(text, request.body);
    if (head.status == 0) throw closed("before");
  }

  Task<> read(std::function<bool(std::string_view)> take) {
    take_ = std::move(take);
    if (!done && wants_more({})) co_await receive();
    if (failure_) std::rethrow_exception(failure_);
  }

  void abort(std::string reason) {
    if (abort_reason_.empty()) abort_reason_ = std::move(reason);
    if (connection_) connection_->close();
  }

  Head head;
  asio::ip::address address;
  bool done = false;

 private:
  /// Leaves the head's status at 0 if the connection closes first.
  Task<> exchange_heads(std::string_view request_head, std::string_view body) {
    address = connection_->address();
    connection_->start_writing(request_head, body);
    error_.clear();
    co_await receive();
    const bool wrote_all = co_await connection_->stop_writing();
    reusable_ = wrote_all && head.keep_alive;
    if (failure_) std::rethrow_exception(failure_);
  }

  /// Reads until wants_more() says no.
  Task<bool> receive() {
    connection_->start_reading(*this, head.status != 0);
    return paused_.wait();
  }

  void on_read(ErrorCode error, std::span<char> bytes) override {
    if (!error_) error_ = error;
    wants_more(bytes) ? connection_->start_reading(*this, head.status != 0) : paused_.notify();
  }

  /// Consumes what has been received. An exception is kept for the coroutine that waits.
  bool wants_more(std::span<char> bytes) {
    try {
      if (head.status == 0) {
        unread_.append(bytes.data(), bytes.size());
        return !take_head() && !error_;
      }
      std::string joined = std::exchange(unread_, {});
      return take_piece(joined.empty() ? bytes : std::span<char>(joined.append(bytes.data(), bytes.size())));
    } catch (const ParseError& error) {
      failure_ =
          std::make_exception_ptr(CallFailed(fmt::format("malformed HTTP reply: {}", error.what()), Mishap::closed));
    } catch (const std::exception&) {
      failure_ = std::current_exception();
    }
    return false;
  }

  /// Passes over interim replies, such as 100 Continue. False if more input is needed.
  bool take_head() {
    while (true) {
      const std::size_t size = head_size(unread_);
      if (size == 0 && unread_.size() > max_reply_head_bytes) throw ParseError("its headers are too long");
      if (size == 0) return false;
      head_text_.assign(unread_, 0, size);
      unread_.erase(0, size);
      Head parsed = parser_.parse_head(head_text_);
      if (parsed.status < 200) continue;
      head = std::move(parsed);
      return true;
    }
  }

  /// True if more is to be read.
  bool take_piece(std::span<char> bytes) {
    const Parser::Progress progress = parser_.parse_body(bytes);
    unread_.assign(bytes.data() + progress.consumed, bytes.size() - progress.consumed);
    done = parser_.done() || (error_ == asio::error::eof && parser_.ends_at_close());
    if (!done && error_ && progress.payload.empty()) throw closed("during");
    if (!done) return progress.payload.empty() || take_(progress.payload);
    take_(progress.payload);
    if (reusable_ && !error_ && unread_.empty() && abort_reason_.empty()) pool_.keep(origin_, std::move(connection_));
    return false;
  }

  CallFailed closed(std::string_view when) const {
    if (!abort_reason_.empty()) return {abort_reason_, Mishap::timed_out};
    const std::string cause = error_ == asio::error::eof ? "" : ": " + error_.message();
    return {fmt::format("the connection was closed {} the reply{}", when, cause), Mishap::closed};
  }

  ConnectionPool& pool_;
  std::string origin_;
  std::unique_ptr<ClientConnection> connection_;
  bool reusable_ = false;
  /// Received and not yet consumed: part of the head, what came with it, or part of a chunk's framing.
  std::string unread_;
  Parser parser_{Parser::Kind::reply};
  std::string head_text_;
  /// Of the last read.
  ErrorCode error_;
  std::exception_ptr failure_;
  std::function<bool(std::string_view)> take_;
  Event paused_{pool_.loop};
  std::string abort_reason_;
  std::stop_callback<std::function<void()>> on_stop_;
};

Call::Call(Client& client, std::stop_token stop) : impl_(std::make_unique<Impl>(*client.pool_, stop)) {}
Call::~Call() = default;
Task<> Call::send(const Url& url, const ClientRequest& request) { return impl_->send(url, request); }
const Head& Call::head() const { return impl_->head; }
Task<> Call::read(std::function<bool(std::string_view)> take) { return impl_->read(std::move(take)); }
std::string Call::address() const { return impl_->address.to_string(); }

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
  limit.start(timeout, [&] { call.abort(fmt::format("no reply within {:g} s", to_seconds(timeout))); });
  try {
    co_await call.send(url, request);
    reply.body.reserve(std::min<std::uint64_t>(call.head().content_length.value_or(0), max_bytes) + json_padding);
    co_await call.read([&](std::string_view piece) { return reply.body.append(piece).size() <= max_bytes; });
    if (reply.body.size() > max_bytes)
      throw CallFailed(fmt::format("the reply exceeds the limit of {} bytes", max_bytes), Mishap::closed);
    reply.status = call.head().status;
    reply.address = call.address();
    for (const Header& header : call.head().headers) reply.headers.emplace_back(header.name, header.value);
  } catch (const CallFailed& failure) {
    reply.failure = failure.what();
    reply.mishap = failure.mishap;
    reply.body.clear();
  }
  reply.body.reserve(reply.body.size() + json_padding);
  co_return reply;
}

}  // namespace kvatlas::http
