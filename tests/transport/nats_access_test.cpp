// Reaching a real nats-server that asks for credentials or TLS.
#include <kvatlas/transport/publisher.hpp>

#include <atomic>
#include <cstdlib>

#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/nats_server.hpp"
#include "tests/support/wait.hpp"
#include "transport/nats_connection.hpp"

namespace kvatlas::test {
namespace {

/// The files of a self-signed certificate for these subject alternative names.
struct Certificate {
  Certificate(const std::string& path, const std::string& names) : cert(path + ".pem"), key(path + ".key") {
    const std::string make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=" +
                             path.substr(path.rfind('/') + 1) + " -addext subjectAltName=" + names + " -keyout " + key +
                             " -out " + cert;
    REQUIRE(std::system((make + " 2>/dev/null").c_str()) == 0);
  }

  std::string cert;
  std::string key;
};

bool carries_a_message(const NatsOptions& options, const std::string& name = "test") {
  std::atomic<bool> received{false};
  NatsConnection connection(options, name);
  connection.subscribe("echo", [&](const NatsMessage& message) { received = message.data == "hello"; });
  connection.publish("echo", "hello");
  return eventually([&] { return received.load(); });
}

std::string refusal_of(const NatsOptions& options) {
  const NatsConnection connection(options, "test");
  eventually([&] { return !connection.last_error().empty(); });
  return connection.last_error();
}

TEST_CASE("nats access: a token is accepted, and a wrong one is reported without being shown") {
  const NatsServer server({"--auth", "right-secret"});
  CHECK(carries_a_message({.url = server.url(), .token = "right-secret"}));
  const std::string refusal = refusal_of({.url = "nats://wrong-secret@" + server.url().substr(7)});
  CHECK_THAT(refusal, contains("Authorization Violation"));
  CHECK_THAT(refusal, !contains("secret"));
}

TEST_CASE("nats access: a password comes from a file as people save it") {
  const NatsServer server({"--user", "me", "--pass", "right-secret"});
  const TempDir folder;
  write_file(folder / "password", "\xEF\xBB\xBFright-secret\r\n\r\n");
  setenv("KVATLAS_NATS_PASSWORD_FILE", (folder / "password").c_str(), 1);
  NatsOptions options = NatsOptions::from_environment();
  unsetenv("KVATLAS_NATS_PASSWORD_FILE");
  options.url = server.url();
  options.user = "me";
  CHECK(carries_a_message(options));
}

TEST_CASE("nats access: secrets and names may hold quotes, backslashes and control characters") {
  const std::string odd = "a\"b\\c\td\\";
  const NatsServer by_password({"--user", odd, "--pass", odd});
  CHECK(carries_a_message({.url = by_password.url(), .user = odd, .password = odd}));
  CHECK(carries_a_message({.url = "nats://" + odd + ":" + odd + "@" + by_password.url().substr(7)}));
  const NatsServer by_token({"--auth", odd});
  CHECK(carries_a_message({.url = by_token.url(), .token = odd}));
  for (const std::string& name : {odd, std::string(512, '\x01'), "\n" + std::string(198, 'x') + "\xC3\xA9"}) {
    CHECK(carries_a_message({.url = by_token.url(), .token = odd}, name));
  }
}

TEST_CASE("nats access: a server that was announced by address may show a certificate for the cluster's name") {
  const auto [names, is_trusted] =
      GENERATE(std::pair("DNS:localhost", true), std::pair("IP:127.0.0.1", true), std::pair("DNS:elsewhere", false));
  const TempDir folder;
  const Certificate given(folder / "given", "DNS:localhost");
  const Certificate announced(folder / "announced", names);
  write_file(folder / "ca.pem", read_file(given.cert) + read_file(announced.cert));
  const std::string route = "nats://127.0.0.1:" + std::to_string(free_port());
  NatsServer first(
      {"--tls", "--tlscert", given.cert, "--tlskey", given.key, "--cluster_name", "c", "--cluster", route});
  const NatsServer second({"--tls", "--tlscert", announced.cert, "--tlskey", announced.key, "--cluster_name", "c",
                           "--cluster", "nats://127.0.0.1:" + std::to_string(free_port()), "--routes", route});
  const NatsOptions options{.url = "tls://localhost" + first.url().substr(16), .tls_ca_file = folder / "ca.pem"};
  // A server names the rest of its cluster when a client connects.
  REQUIRE(eventually([&] { return first.greeting().find(second.url().substr(7)) != std::string::npos; }));
  const NatsConnection connection(options, "test");
  REQUIRE(eventually([&] { return connection.connected(); }));
  first.kill();
  if (is_trusted) {
    CHECK(eventually([&] { return connection.stats().connections == 2; }));
  } else {
    CHECK(eventually([&] { return connection.last_error().find("mismatch") != std::string::npos; }));
    CHECK(connection.stats().connections == 1);
  }
}

TEST_CASE("nats access: TLS checks the server's certificate and shows the client's") {
  const TempDir folder;
  const auto [cert, key] = Certificate(folder / "own", "DNS:localhost,IP:127.0.0.1");
  const NatsServer server({"--tlsverify", "--tlscert", cert, "--tlskey", key, "--tlscacert", cert});
  NatsOptions options{.url = "tls://" + server.url().substr(7), .tls_cert_file = cert, .tls_key_file = key};
  CHECK_THAT(refusal_of(options), contains("certificate"));
  options.tls_ca_file = cert;
  CHECK(carries_a_message(options));
}

TEST_CASE("nats access: a subject that the permissions forbid is reported") {
  const TempDir folder;
  write_file(folder / "nats.conf",
             "authorization { users = [{user: me, password: pw, permissions: {publish: allowed}}] }\n");
  const NatsServer server({"-c", folder / "nats.conf"});
  NatsConnection connection({.url = server.url(), .user = "me", .password = "pw"}, "test");
  connection.publish("forbidden", "");
  REQUIRE(eventually([&] { return !connection.last_error().empty(); }));
  CHECK_THAT(connection.last_error(), contains("forbidden"));
}

TEST_CASE("nats access: the next server of a list takes over") {
  std::array<NatsServer, 2> servers;
  servers[1].kill();
  const NatsConnection connection({.url = servers[0].url() + ", " + servers[1].url()}, "test");
  REQUIRE(eventually([&] { return connection.connected(); }));
  servers[1].start();
  servers[0].kill();
  CHECK(eventually([&] { return connection.stats().connections == 2; }));
}

TEST_CASE("nats access: bad options are refused at once, with the cause and no secret") {
  const auto error_of = [](const NatsOptions& nats, const std::string& worker = "w") -> std::string {
    try {
      const Publisher publisher({.nats = nats, .source = {.model = "m", .worker = worker}});
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
    return "accepted";
  };
  CHECK_THAT(error_of({.url = "http://me:se,cret@127.0.0.1"}), contains("'http://127.0.0.1' is not a NATS URL"));
  CHECK_THAT(error_of({.url = "nats://127.0.0.1:99999"}), contains("not a NATS URL"));
  CHECK_THAT(error_of({.url = "nats://127.0.0.1:1", .credentials_file = "/no/such.creds"}), contains("/no/such.creds"));
  CHECK_THAT(error_of({.url = "nats://127.0.0.1:1"}, ""), contains("worker id is empty"));
  CHECK(without_secrets("nats://a:b@one:1,tls://token@two") == "nats://one:1,tls://two");
}

}  // namespace
}  // namespace kvatlas::test
