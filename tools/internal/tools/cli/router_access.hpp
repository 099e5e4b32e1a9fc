// How a command reaches a running `kvatlas serve`.
#pragma once

#include "net/message.hpp"
#include "net/options.hpp"
#include "tools/cli/command.hpp"

namespace kvatlas::cli {

struct RouterAccess {
  std::string url = "http://127.0.0.1:8090";
  Secret token;
  http::ClientOptions client;

  /// Adds --url and the flags for the token and for TLS.
  void declare(Command& command, const char* url_help);
  /// Sends the request with the token. Throws std::runtime_error if there is no reply.
  http::Reply fetch(http::ClientRequest request) const;
  /// Throws std::runtime_error if the router did not let the command in.
  static void check_admitted(const http::Reply& reply);
};

}  // namespace kvatlas::cli
