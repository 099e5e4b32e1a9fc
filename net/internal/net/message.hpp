// HTTP messages, as the server and the client see them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_text.hpp"
#include "base/text.hpp"

namespace kvatlas::http {

inline constexpr std::string_view json_type = "application/json";

struct Header {
  std::string_view name;
  std::string_view value;
};

/// Headers as an argument: a vector, an array or a braced list.
struct Headers : std::span<const Header> {
  using span::span;
  Headers(std::initializer_list<Header> list) : span(list.begin(), list.size()) {}
};

/// The first header of that name, in any case; empty if there is none.
std::string_view find_header(Headers headers, std::string_view name);

/// The first line and the headers of a request or a reply. Its views point into the text that was parsed.
struct Head {
  std::string_view method;
  std::string_view target;
  int status = 0;
  std::vector<Header> headers;
  std::optional<std::uint64_t> content_length;
  bool http_1_1 = true;
  bool chunked = false;
  bool keep_alive = false;
};

/// A request that the server has received. The views last as long as its Exchange.
struct Request {
  static Request from(std::string_view method, std::string_view target, std::vector<Header> headers);

  std::string_view header(std::string_view name) const { return find_header(headers, name); }
  /// A query parameter, decoded.
  std::optional<std::string> parameter(std::string_view name) const;

  std::string_view method;
  /// The path and the query, as they were sent: not percent-decoded.
  std::string_view target;
  std::string_view path;
  std::string_view query;
  std::vector<Header> headers;
  /// Followed by `json_padding` readable bytes.
  std::string_view body = only_padding;
  /// The client has shown a TLS certificate that the server trusts.
  bool has_certificate = false;

 private:
  static constexpr char only_padding[json_padding] = {};
};

/// A request to send. The client adds Host and Content-Length, and Content-Type: application/json to a body that has no
/// type.
struct ClientRequest {
  std::string_view method = "GET";
  /// Follows the URL's own path.
  std::string_view target;
  std::vector<Header> headers;
  std::string_view body;
};

/// Why a call got no whole reply.
enum class Mishap : std::uint8_t {
  none,
  /// This process lacks descriptors, ports or memory. That says nothing about the server.
  starved,
  /// No connection could be made, so the server cannot have seen the request.
  unreachable,
  /// The connection ended early, or carried something other than HTTP.
  closed,
  timed_out,
};

/// A whole reply, or the reason that there is none.
struct Reply {
  std::string_view header(std::string_view name) const;

  /// 0 if there is no reply.
  int status = 0;
  std::string failure;
  Mishap mishap = Mishap::none;
  /// The numeric address that answered.
  std::string address;
  std::vector<std::pair<std::string, std::string>> headers;
  /// Its capacity leaves `json_padding` bytes after it.
  std::string body;
};

/// Control characters are percent-encoded, so any text is safe.
void append_header_value(std::string& text, std::string_view value);
/// Appends "name: value" and a line end, with the value as above.
void append_header(std::string& head, std::string_view name, std::string_view value);

/// Makes any text safe as a segment of a path, or as a value in a query.
std::string percent_encode(std::string_view text);
/// Undoes percent-encoding. A malformed escape stays as it is.
std::string percent_decode(std::string_view text);

/// {"error": "message"}, or OpenAI's shape if `path` is under /v1/.
std::string error_body(std::string_view path, int status, std::string_view message);

/// Whether an Authorization header carries this bearer token. The time taken says nothing about the token.
bool bearer_matches(std::string_view authorization, std::string_view token);

}  // namespace kvatlas::http
