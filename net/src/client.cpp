#include "net/client.hpp"

#include "link.hpp"
#include "parser.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace kvatlas::http {

/// Idle connections, by origin. The newest is reused first, so that a surplus times out.
class Client::Pool final : Link::User {
 public:
  Pool(EventLoop& loop, ClientOptions options) : dialer(loop, std::move(options)) {}

  std::shared_ptr<Link> take(const std::string& origin) {
    const auto place = idle_.find(origin);
    if (place == idle_.end() || place->second.empty()) return nullptr;
    auto link = std::move(place->second.back());
    place->second.pop_back();
    link->timer.cancel();
    return link;
  }

  void keep(std::shared_ptr<Link> link) {
    auto& links = idle_[link->url().origin];
    if (links.size() >= dialer.options().max_idle_per_origin) return link->close();
    link->user = this;
    link->want(Watch::readable);
    link->timer.start(dialer.options().idle_timeout, [this, &idle = *link] { drop(idle); });
    links.push_back(std::move(link));
  }

  /// Forgets an origin whose last connection did not come back.
  void tidy(const std::string& origin) {
    const auto place = idle_.find(origin);
    if (place != idle_.end() && place->second.empty()) idle_.erase(place);
  }

  Dialer dialer;
  /// Every read of the loop goes here. Its size bounds what a proxy holds for one slow client.
  std::array<char, 32768> buffer;

 private:
  /// An idle connection has nothing to say but goodbye.
  void on_ready(Link& link, unsigned) override { drop(link); }

  void drop(Link& link) {
    const auto held = link.shared_from_this();
    link.close();
    std::erase(idle_[link.url().origin], held);
    tidy(link.url().origin);
  }

  std::unordered_map<std::string, std::vector<std::shared_ptr<Link>>> idle_;
};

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

class Transfer final : public Call, Link::User {
 public:
  Transfer(Client::Pool& pool, const Url& url, const ClientRequest& request, ReplyReader& reader)
      : pool_(pool), reader_(reader), head_(request_head(url, request)), body_(request.body) {
    link_ = pool.take(url.origin);
    if (!link_) {
      connect(url);
      return;
    }
    link_->user = this;
    may_be_stale_ = true;
    write();
  }

  ~Transfer() override { close(); }

  void pause() override { set_paused(true); }
  void resume() override { set_paused(false); }

 private:
  void connect(const Url& url) {
    link_ = std::make_shared<Link>(pool_.dialer, url);
    link_->user = this;
    link_->connect();
  }

  void close() {
    if (!link_) return;
    link_->close();
    pool_.tidy(link_->url().origin);
    link_.reset();
  }

  void fail(const std::string& reason, bool reached = true) {
    close();
    reader_.on_failure({reason, reached});
  }

  void set_paused(bool paused) {
    paused_ = paused;
    if (link_) link_->want((paused_ ? Watch::none : Watch::readable) | (writing_ ? Watch::writable : Watch::none));
  }

  void on_connect_failure(const std::string& reason) override { fail(reason, false); }

  void on_ready(Link& link, unsigned ready) override {
    if ((ready & Watch::writable) && writing_) write();
    if (ready & Watch::readable) read(link);
  }

  /// A failure here only ends the writing: a server that refuses a request may have replied before it closed.
  void write() {
    while (writing_) {
      const std::size_t of_head = std::min(written_, head_.size());
      const auto size = link_->write(std::string_view(head_).substr(of_head), body_.substr(written_ - of_head));
      if (size == 0) break;
      if (size > 0) written_ += static_cast<std::size_t>(size);
      writing_ = size > 0 && written_ < head_.size() + body_.size();
    }
    set_paused(paused_);
  }

  void read(Link& link) {
    // Unconsumed chunk framing goes before the new bytes.
    const std::size_t carried = has_head_ ? input_.size() : 0;
    char* buffer = pool_.buffer.data();
    std::memcpy(buffer, input_.data(), carried);
    const auto size = link.read({buffer + carried, pool_.buffer.size() - carried});
    if (size == 0) return;
    if (size == Link::closed) return on_closed(link);
    may_be_stale_ = false;
    std::span<char> bytes(buffer, carried + static_cast<std::size_t>(size));
    try {
      if (has_head_ || read_head(link, bytes)) read_body(bytes);
    } catch (const ParseError& error) {
      fail(fmt::format("malformed HTTP reply: {}", error.what()));
    }
  }

  /// Leaves what follows the head in `bytes`. False if the head is incomplete, or if the reader ended the call.
  bool read_head(const Link& link, std::span<char>& bytes) {
    Head head;
    std::string text;
    while (head.status < 200) {
      const std::size_t before = input_.size();
      input_.append(bytes.data(), bytes.size());
      const std::size_t size = head_size(input_, before);
      if (size == 0 && input_.size() > max_reply_head_bytes) throw ParseError("its headers are too long");
      if (size == 0) return false;
      text = std::exchange(input_, {});
      head = parser_.parse_head(std::string_view(text).substr(0, size));
      bytes = bytes.subspan(size - before);
    }
    has_head_ = true;
    reusable_ = head.keep_alive && written_ == head_.size() + body_.size();
    writing_ = false;
    set_paused(paused_);
    std::string().swap(head_);
    reader_.on_head({head.status, std::move(head.headers), head.content_length});
    return link.user != nullptr;
  }

  void read_body(std::span<char> bytes) {
    const Parser::Progress progress = parser_.parse_body(bytes);
    input_.assign(bytes.data() + progress.consumed, bytes.size() - progress.consumed);
    const bool last = parser_.done();
    if (last && reusable_ && input_.empty()) pool_.keep(std::exchange(link_, nullptr));
    if (last) close();
    if (last || !progress.payload.empty()) reader_.on_body(progress.payload, last);
  }

  void on_closed(const Link& link) {
    if (std::exchange(may_be_stale_, false) && (head_.starts_with("GET ") || link.closed_before_delivery())) {
      // The server closed a kept connection just as we reused it. A request that it may have read is not sent again,
      // since that request may be what ended it.
      close();
      written_ = 0;
      writing_ = true;
      return connect(link.url());
    }
    if (has_head_ && parser_.ends_at_close() && link.failure().empty()) {
      close();
      return reader_.on_body({}, true);
    }
    fail(fmt::format("the connection was closed {} the reply{}{}", has_head_ ? "during" : "before",
                     link.failure().empty() ? "" : ": ", link.failure()));
  }

  Client::Pool& pool_;
  ReplyReader& reader_;
  /// Null once the call is over.
  std::shared_ptr<Link> link_;
  std::string head_;
  std::string_view body_;
  std::size_t written_ = 0;
  Parser parser_{Parser::Kind::reply};
  std::string input_;
  bool writing_ = true;
  bool paused_ = false;
  bool may_be_stale_ = false;
  bool has_head_ = false;
  bool reusable_ = false;
};

class Fetch final : public Call, ReplyReader {
 public:
  Fetch(Client::Pool& pool, const Url& url, ClientRequest request, Duration timeout, std::function<void(Reply)> done)
      : body_(request.body),
        max_bytes_(pool.dialer.options().max_reply_bytes),
        done_(std::move(done)),
        timer_(pool.dialer.loop()) {
    request.body = body_;
    transfer_.emplace(pool, url, request, static_cast<ReplyReader&>(*this));
    timer_.start(timeout, [this, timeout] {
      const double seconds = std::chrono::duration<double>(timeout).count();
      finish({.failure = fmt::format("no reply within {:g} s", seconds), .timed_out = true});
    });
  }

  void pause() override {
    if (transfer_) transfer_->pause();
  }
  void resume() override {
    if (transfer_) transfer_->resume();
  }

 private:
  void on_head(const ReplyHead& head) override {
    reply_.status = head.status;
    for (const Header& header : head.headers) reply_.headers.emplace_back(header.name, header.value);
    reply_.body.reserve(std::min<std::uint64_t>(head.content_length.value_or(0), max_bytes_) + json_padding);
  }

  void on_body(std::string_view data, bool last) override {
    if (reply_.body.size() + data.size() > max_bytes_) {
      return finish({.failure = fmt::format("the reply exceeds the limit of {} bytes", max_bytes_)});
    }
    reply_.body += data;
    if (last) finish(std::move(reply_));
  }

  void on_failure(const Failure& failure) override { finish({.failure = failure.reason}); }

  void finish(Reply reply) {
    timer_.cancel();
    transfer_.reset();
    reply.body.reserve(reply.body.size() + json_padding);
    std::exchange(done_, nullptr)(std::move(reply));
  }

  std::string body_;
  std::size_t max_bytes_;
  std::function<void(Reply)> done_;
  Reply reply_;
  Timer timer_;
  std::optional<Transfer> transfer_;
};

}  // namespace

std::string_view Reply::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (equal_ignoring_case(key, name)) return value;
  }
  return {};
}

Client::Client(EventLoop& loop, ClientOptions options) : pool_(std::make_unique<Pool>(loop, std::move(options))) {}

Client::~Client() = default;

std::unique_ptr<Call> Client::send(const Url& url, const ClientRequest& request, ReplyReader& reader) {
  return std::make_unique<Transfer>(*pool_, url, request, reader);
}

std::unique_ptr<Call> Client::fetch(const Url& url, const ClientRequest& request, Duration timeout,
                                    std::function<void(Reply)> done) {
  return std::make_unique<Fetch>(*pool_, url, request, timeout, std::move(done));
}

Reply BlockingClient::fetch(const Url& url, const ClientRequest& request, Duration timeout) {
  Reply result;
  const auto call = client_.fetch(url, request, timeout, [&](Reply reply) {
    result = std::move(reply);
    loop_.stop();
  });
  loop_.run();
  if (result.status == 0) {
    throw std::runtime_error(fmt::format("{}{}{}: {}", url.origin, url.path, request.target, result.failure));
  }
  return result;
}

}  // namespace kvatlas::http
