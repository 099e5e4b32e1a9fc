#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

struct HostPort {
  /// A name or an address, without brackets.
  std::string host;
  std::uint16_t port = 0;

  /// Reads "host:port" or "[::1]:port". Throws std::invalid_argument.
  static HostPort parse(std::string_view text);
  std::string text() const;
  /// The same in the one spelling that each address has. It is empty if the host is a name.
  std::string numeric_text() const;
};

struct Url {
  bool tls = false;
  HostPort address;
  /// What comes before each request's target: empty, or like "/base".
  std::string path;
  /// Like "http://host:80". Requests with one origin share connections.
  std::string origin;

  /// Reads "http[s]://host[:port][/path]", after bracket_ipv6(). Throws std::invalid_argument.
  static Url parse(std::string_view text);
};

/// Turns "http://fd00::7:8000" into "http://[fd00::7]:8000", for any scheme, and returns other texts as they are.
/// A template such as "http://$(POD_IP):8000" gives the first form wherever the address happens to be IPv6.
std::string bracket_ipv6(std::string_view url);

}  // namespace kvatlas
