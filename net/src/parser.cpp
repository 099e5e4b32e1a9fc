#include "parser.hpp"

// Boost 1.74 uses std::exchange without including it.
#include <utility>

#include <boost/beast/http/basic_parser.hpp>
#include <boost/beast/http/status.hpp>

#include <cstring>
#include <limits>
#include <variant>

namespace kvatlas::http {
namespace {

namespace beast = boost::beast;
using beast::error_code;

std::string_view view(beast::string_view text) { return {text.data(), text.size()}; }

template <bool is_request>
class Message final : public beast::http::basic_parser<is_request> {
 public:
  Message() {
    // The callers have their own limits. In Boost 1.74, "no limit" refuses every body.
    this->body_limit(std::numeric_limits<std::uint64_t>::max());
    this->header_limit(std::numeric_limits<std::uint32_t>::max());
  }

  Head parse_head(std::string_view text) {
    head_.headers.reserve(16);
    text_ = text;
    put(text);
    if (!this->is_header_done()) throw ParseError("the head is incomplete");
    if (const auto length = this->content_length()) head_.content_length = *length;
    head_.chunked = this->chunked();
    head_.keep_alive = this->keep_alive();
    // Two readers of such a message might disagree on where it ends.
    const std::string_view encoding = find_header(head_.headers, "transfer-encoding");
    if (!encoding.empty() && !equal_ignoring_case(encoding, "chunked")) {
      throw ParseError("the only Transfer-Encoding supported is chunked");
    }
    text_ = {};
    this->eager(true);
    return std::move(head_);
  }

  Parser::Progress parse_body(std::span<char> bytes) {
    if (bytes.empty() || this->is_done()) return {};
    payload_ = {};
    const std::size_t consumed = put({bytes.data(), bytes.size()});
    if (!this->is_done() && bytes.size() - consumed > Parser::max_framing_bytes) {
      throw ParseError("a chunk's framing is too long");
    }
    return {consumed, payload_};
  }

 private:
  std::size_t put(std::string_view text) {
    error_code error;
    const std::size_t consumed =
        beast::http::basic_parser<is_request>::put(boost::asio::const_buffer(text.data(), text.size()), error);
    if (error && error != beast::http::error::need_more) throw ParseError(error.message());
    return consumed;
  }

  void on_request_impl(beast::http::verb, beast::string_view method, beast::string_view target, int version,
                       error_code&) override {
    head_.method = view(method);
    head_.target = view(target);
    head_.http_1_1 = version >= 11;
  }

  void on_response_impl(int status, beast::string_view, int, error_code&) override { head_.status = status; }

  void on_field_impl(beast::http::field, beast::string_view name, beast::string_view value,
                     error_code& error) override {
    if (text_.empty()) return;  // A trailer.
    // A value folded over several lines comes in a temporary buffer. RFC 9112 lets us refuse it.
    const std::less<const char*> before;
    if (!value.empty() && (before(value.data(), text_.data()) || !before(value.data(), text_.data() + text_.size()))) {
      error = beast::http::error::bad_obs_fold;
    }
    head_.headers.push_back({view(name), value.empty() ? "" : view(value)});
  }

  /// Joins each piece to those before it, over the framing between them.
  std::size_t on_body_impl(beast::string_view piece, error_code&) override {
    if (payload_.empty()) {
      payload_ = view(piece);
    } else {
      std::memmove(const_cast<char*>(payload_.data()) + payload_.size(), piece.data(), piece.size());
      payload_ = {payload_.data(), payload_.size() + piece.size()};
    }
    return piece.size();
  }

  std::size_t on_chunk_body_impl(std::uint64_t, beast::string_view piece, error_code& error) override {
    return on_body_impl(piece, error);
  }

  void on_header_impl(error_code&) override {}
  void on_body_init_impl(const boost::optional<std::uint64_t>&, error_code&) override {}
  void on_chunk_header_impl(std::uint64_t, beast::string_view, error_code&) override {}
  void on_finish_impl(error_code&) override {}

  Head head_;
  std::string_view text_;
  std::string_view payload_;
};

}  // namespace

class Parser::Impl {
 public:
  Kind kind;
  std::variant<Message<true>, Message<false>> message;
};

Parser::Parser(Kind kind) : impl_(std::make_unique<Impl>()) { impl_->kind = kind; }

Parser::~Parser() = default;

Head Parser::parse_head(std::string_view text) {
  if (impl_->kind == Kind::request) return impl_->message.emplace<Message<true>>().parse_head(text);
  return impl_->message.emplace<Message<false>>().parse_head(text);
}

Parser::Progress Parser::parse_body(std::span<char> bytes) {
  return std::visit([&](auto& message) { return message.parse_body(bytes); }, impl_->message);
}

bool Parser::done() const {
  return std::visit([](const auto& message) { return message.is_done(); }, impl_->message);
}

bool Parser::ends_at_close() const {
  return std::visit([](const auto& message) { return message.need_eof(); }, impl_->message);
}

std::size_t head_size(std::string_view text, std::size_t searched) {
  // A blank line of either kind ends the search, so that bare line feeds get an error rather than a wait.
  for (std::size_t at = text.find('\n', searched < 2 ? 0 : searched - 2); at != std::string_view::npos;
       at = text.find('\n', at + 1)) {
    if (text.substr(at + 1).starts_with("\r\n")) return at + 3;
    if (text.substr(at + 1).starts_with('\n')) return at + 2;
  }
  return 0;
}

std::string_view reason_phrase(int status) {
  const auto known = beast::http::int_to_status(static_cast<unsigned>(status));
  return known == beast::http::status::unknown ? "Unknown" : view(beast::http::obsolete_reason(known));
}

}  // namespace kvatlas::http
