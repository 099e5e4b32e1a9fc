// Names and descriptors, for code that sets a service up. These calls may block.
#pragma once

#include <string>
#include <vector>

namespace kvatlas::http {

/// The numeric addresses of a name; empty if the name does not exist.
/// Throws std::runtime_error if the name service gives no answer.
std::vector<std::string> resolve(const std::string& host);

/// Whether the host has addresses, and only loopback ones.
bool is_loopback(const std::string& host);

/// Lets the process open as many files as its hard limit allows. A stream takes two descriptors and a ZMQ worker up to
/// three, so the usual soft limit of 1,024 is far too low.
void raise_file_limit();

}  // namespace kvatlas::http
