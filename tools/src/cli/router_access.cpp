#include "tools/cli/router_access.hpp"

#include "net/blocking_client.hpp"

namespace kvatlas::cli {

void RouterAccess::declare(Command& command, const char* url_help) {
  command.option("--url", url, "URL", url_help);
  command.secret("--token", token, "Holds the service's bearer token; or set KVATLAS_TOKEN");
  command.option("--tls-ca-file", client.tls.ca_file, "FILE", "The authority that signed its certificate");
  command.option("--tls-cert-file", client.tls.cert_file, "FILE", "A client certificate, if it asks for one");
  command.option("--tls-key-file", client.tls.key_file, "FILE", "The client certificate's key");
}

http::Reply RouterAccess::fetch(http::ClientRequest request) const {
  if (!token.empty()) request.headers.push_back({"Authorization", token.bearer()});
  return http::BlockingClient(client).fetch(Url::parse(url), request, std::chrono::seconds(15));
}

void RouterAccess::check_admitted(const http::Reply& reply) {
  if (reply.status == 401) throw std::runtime_error("the service wants its token: set KVATLAS_TOKEN or --token-file");
  if (reply.status == 403)
    throw std::runtime_error("the service wants a client certificate: set --tls-cert-file and --tls-key-file");
}

}  // namespace kvatlas::cli
