#include "base/address.hpp"

#include "base/text.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <stdexcept>

namespace kvatlas {
namespace {

/// Reads "host[:port]". The port stays as it is if there is none.
bool read_authority(std::string_view text, HostPort& address, bool need_port) {
  const bool bracketed = text.starts_with('[');
  const std::size_t end = bracketed ? text.find(']') : std::min(text.find(':'), text.size());
  if (end == std::string_view::npos) return false;
  address.host = bracketed ? text.substr(1, end - 1) : text.substr(0, end);
  const auto allowed = [&](unsigned char c) {
    return std::isalnum(c) || c == '.' || c == '-' || c == '_' || (bracketed && (c == ':' || c == '%'));
  };
  if (address.host.empty() || !std::all_of(address.host.begin(), address.host.end(), allowed)) return false;
  text.remove_prefix(end + bracketed);
  if (text.empty()) return !need_port;
  const auto [rest, error] = std::from_chars(text.data() + 1, text.data() + text.size(), address.port);
  return text.front() == ':' && error == std::errc() && rest == text.data() + text.size();
}

}  // namespace

HostPort HostPort::parse(std::string_view text) {
  HostPort address;
  if (!read_authority(text, address, true)) {
    throw std::invalid_argument(fmt::format("'{}' is not HOST:PORT, such as 127.0.0.1:8090 or [::1]:8090", text));
  }
  return address;
}

std::string HostPort::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::string HostPort::numeric_text() const {
  const int family = host.find(':') == std::string::npos ? AF_INET : AF_INET6;
  in6_addr bytes{};
  char spelt[INET6_ADDRSTRLEN];
  if (inet_pton(family, host.c_str(), &bytes) != 1) return {};
  return HostPort{inet_ntop(family, &bytes, spelt, sizeof spelt), port}.text();
}

std::string bracket_ipv6(std::string_view url) {
  const std::size_t scheme_end = url.find("://");
  if (scheme_end == std::string_view::npos) return std::string(url);
  const std::size_t user_end = url.rfind('@');
  const std::size_t start = user_end == std::string_view::npos ? scheme_end + 3 : user_end + 1;
  const std::string_view authority = url.substr(start, url.find('/', start) - start);
  const std::string host(authority.substr(0, authority.rfind(':')));
  in6_addr parsed{};
  if (inet_pton(AF_INET6, host.c_str(), &parsed) != 1) return std::string(url);
  return fmt::format("{}[{}]{}", url.substr(0, start), host, url.substr(start + host.size()));
}

Url Url::parse(std::string_view text) {
  if (text.find('@') != std::string_view::npos) {
    throw std::invalid_argument("an HTTP URL may not hold a user name or password");
  }
  const std::size_t scheme_end = text.find("://");
  const std::string_view scheme = text.substr(0, scheme_end);
  Url url;
  url.tls = equal_ignoring_case(scheme, "https");
  url.address.port = url.tls ? 443 : 80;
  bool valid = scheme_end != std::string_view::npos && (url.tls || equal_ignoring_case(scheme, "http"));
  if (valid) {
    const std::string rest = bracket_ipv6(text).substr(scheme_end + 3);
    const std::size_t slash = std::min(rest.find('/'), rest.size());
    url.path = rest.substr(slash);
    const auto allowed = [](char c) { return c > ' ' && c <= '~' && c != '?' && c != '#'; };
    valid = read_authority(rest.substr(0, slash), url.address, false) && url.address.port != 0 &&
            std::all_of(url.path.begin(), url.path.end(), allowed);
  }
  if (!valid) {
    throw std::invalid_argument(
        fmt::format("'{}' is not a URL like http://host:8000, http://[fd00::7]:8000 or https://host", text));
  }
  while (url.path.ends_with('/')) url.path.pop_back();
  url.origin = (url.tls ? "https://" : "http://") + url.address.text();
  return url;
}

}  // namespace kvatlas
