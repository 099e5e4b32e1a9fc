#include "tools/status/status.hpp"

#include <fmt/core.h>

#include "net/blocking_client.hpp"
#include "tools/cli/command.hpp"

namespace kvatlas {
namespace {

struct StatusOptions {
  std::string url = "http://127.0.0.1:8090";
  std::string token;
  bool json = false;
};

int show_status(const StatusOptions& options) {
  const std::string authorization = "Bearer " + options.token;
  http::ClientRequest request{.target = "/status"};
  if (!options.token.empty()) request.headers.push_back({"Authorization", authorization});
  const http::Reply reply = http::BlockingClient().fetch(Url::parse(options.url), request, std::chrono::seconds(15));
  if (reply.status == 401) throw std::runtime_error("the service wants its token: set KVATLAS_TOKEN or --token-file");
  if (reply.status != 200) {
    throw std::runtime_error(fmt::format("{} answered {}; is it `kvatlas serve`?", options.url, reply.status));
  }
  const std::string text = format_status(reply.body);
  fmt::print("{}", options.json ? reply.body + '\n' : text);
  return 0;
}

const cli::Registration registration("status", "Show a service's workers, hits and problems",
                                     [](cli::Command& command) {
                                       auto& options = command.state<StatusOptions>();
                                       command.option("--url", options.url, "URL", "Where `kvatlas serve` listens");
                                       command.secret("--token", options.token,
                                                      "Holds the service's bearer token; or set KVATLAS_TOKEN");
                                       command.flag("--json", options.json, "Print one JSON object");
                                       command.run([&options] { return show_status(options); });
                                     });

}  // namespace
}  // namespace kvatlas
