#include "tools/cli/nats_flags.hpp"

namespace kvatlas::cli {

Option& add_nats_flags(Command& command, NatsOptions& nats, const char* url_help) {
  command.heading("NATS");
  Option& url = command.option("--nats", nats.url, "URL", url_help);
  const auto add = [&](const char* name, std::string& value, const char* value_name, const char* help) {
    command.option(name, value, value_name, help).from_environment();
  };
  add("--namespace", nats.name_space, "NAME", "Keeps deployments on one broker apart");
  command.secret("--nats-token", nats.token, "Holds the broker's token; or set KVATLAS_NATS_TOKEN");
  add("--nats-user", nats.user, "NAME", "The user to log in as");
  command.secret("--nats-password", nats.password, "Holds the user's password; or set KVATLAS_NATS_PASSWORD");
  add("--nats-credentials-file", nats.credentials_file, "FILE", "A NATS .creds file");
  add("--nats-tls-ca-file", nats.tls_ca_file, "FILE", "The authority that signed the broker's certificate");
  add("--nats-tls-cert-file", nats.tls_cert_file, "FILE", "A client certificate");
  add("--nats-tls-key-file", nats.tls_key_file, "FILE", "The client certificate's key");
  command.heading("Options");
  return url;
}

}  // namespace kvatlas::cli
