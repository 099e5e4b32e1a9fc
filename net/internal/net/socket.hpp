// TCP sockets, all of them non-blocking and without Nagle's delay.
#pragma once

#include "base/address.hpp"

#include <cerrno>

namespace kvatlas::http {

/// The numeric addresses of a name, without repeats; empty if the name does not exist. It may block.
/// Throws std::runtime_error if the name service gives no answer.
std::vector<std::string> resolve(const std::string& host);

/// Whether the host has addresses, and only loopback ones. It may block.
bool is_loopback(const std::string& host);

/// Whether the text is an IPv4 or IPv6 address rather than a name.
bool is_numeric_address(const std::string& host);

/// Returns a listening socket, and sets `address.port` to its port. Throws std::runtime_error.
int listen_on(HostPort& address);

/// Returns a socket that is connecting to a numeric address, or -1 with errno set.
int start_connecting(const HostPort& address);

/// Lets the process open as many files as its hard limit allows; the usual soft limit is 1,024.
void raise_file_limit();

/// Whether the call that just failed only has to be repeated later.
inline bool would_block() { return errno == EAGAIN || errno == EINTR; }

std::string error_text(int error_number);

}  // namespace kvatlas::http
