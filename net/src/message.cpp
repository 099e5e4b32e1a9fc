#include "net/message.hpp"

#include <fmt/core.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <charconv>

namespace kvatlas::http {
namespace {

bool is_control(char c) { return (static_cast<unsigned char>(c) < 0x20 && c != '\t') || c == 0x7f; }

std::string_view openai_error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 404) return "not_found_error";
  return status < 500 ? "invalid_request_error" : "server_error";
}

/// A client that takes the server for a forward proxy sends "http://host/path" where others send "/path".
std::string_view without_origin(std::string_view target) {
  for (const std::string_view scheme : {"http://", "https://"}) {
    if (!equal_ignoring_case(target.substr(0, scheme.size()), scheme)) continue;
    const std::size_t start = target.find_first_of("/?", scheme.size());
    return start == std::string_view::npos || target[start] == '?' ? "/" : target.substr(start);
  }
  return target;
}

}  // namespace

std::string_view find_header(Headers headers, std::string_view name) {
  for (const Header& header : headers) {
    if (equal_ignoring_case(header.name, name)) return header.value;
  }
  return {};
}

Request Request::from(std::string_view method, std::string_view target, std::vector<Header> headers) {
  target = without_origin(target);
  const std::string_view path = target.substr(0, target.find('?'));
  return {method, target, path, target.substr(std::min(path.size() + 1, target.size())), std::move(headers)};
}

std::optional<std::string> Request::parameter(std::string_view name) const {
  for (std::string_view rest = query; !rest.empty();) {
    std::string pair(rest.substr(0, rest.find('&')));
    rest.remove_prefix(std::min(pair.size() + 1, rest.size()));
    std::replace(pair.begin(), pair.end(), '+', ' ');
    const std::size_t equals = pair.find('=');
    if (percent_decode(pair.substr(0, equals)) != name) continue;
    return equals == std::string::npos ? "" : percent_decode(pair.substr(equals + 1));
  }
  return std::nullopt;
}

std::string_view Reply::header(std::string_view name) const {
  for (const auto& [key, value] : headers) {
    if (equal_ignoring_case(key, name)) return value;
  }
  return {};
}

void append_header_value(std::string& text, std::string_view value) {
  if (std::none_of(value.begin(), value.end(), is_control)) {
    text += value;
  } else {
    for (const char c : value) text += is_control(c) ? fmt::format("%{:02X}", int{c}) : std::string(1, c);
  }
}

void append_header(std::string& head, std::string_view name, std::string_view value) {
  append_header_value(head.append(name).append(": "), value);
  head += "\r\n";
}

std::string percent_encode(std::string_view text) {
  std::string encoded;
  for (const unsigned char c : text)
    encoded += std::isalnum(c) || c == '-' ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  return encoded;
}

std::string percent_decode(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = 0;
    const char* digits = text.data() + i + 1;
    if (text[i] == '%' && i + 2 < text.size() && std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i];
    }
  }
  return decoded;
}

std::string error_body(std::string_view path, int status, std::string_view message) {
  // Clients print the message, and it may quote a name that someone else chose.
  const std::string text = json_string(printable(message));
  if (!path.starts_with("/v1/")) return fmt::format(R"({{"error":{}}})", text);
  return fmt::format(R"({{"error":{{"message":{},"type":"{}","param":null,"code":{}}}}})", text,
                     openai_error_type(status), status);
}

bool bearer_matches(std::string_view authorization, std::string_view token) {
  constexpr std::string_view scheme = "Bearer ";
  if (!equal_ignoring_case(authorization.substr(0, scheme.size()), scheme)) return false;
  std::string_view given = authorization.substr(scheme.size());
  given.remove_prefix(std::min(given.find_first_not_of(' '), given.size()));
  const bool same_size = given.size() == token.size();
  return (CRYPTO_memcmp(given.data(), same_size ? token.data() : given.data(), given.size()) == 0) && same_size;
}

}  // namespace kvatlas::http
