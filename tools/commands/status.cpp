#include "tools/status/status.hpp"

#include <fmt/core.h>

#include "tools/cli/router_access.hpp"

namespace kvatlas {
namespace {

struct StatusOptions {
  cli::RouterAccess router;
  bool json = false;
};

int show_status(const StatusOptions& options) {
  const http::Reply reply = options.router.fetch({.target = "/status"});
  cli::RouterAccess::check_admitted(reply);
  if (reply.status != 200) {
    throw std::runtime_error(fmt::format("{} answered {}; is it `kvatlas serve`?", options.router.url, reply.status));
  }
  const std::string text = format_status(reply.body);
  fmt::print("{}", options.json ? reply.body + '\n' : text);
  return 0;
}

const cli::Registration registration("status", "Show a service's workers, hits and problems",
                                     [](cli::Command& command) {
                                       auto& options = command.state<StatusOptions>();
                                       options.router.declare(command, "Where `kvatlas serve` listens");
                                       command.flag("--json", options.json, "Print one JSON object");
                                       command.run([&options] { return show_status(options); });
                                     });

}  // namespace
}  // namespace kvatlas
