#pragma once

#include <string>

namespace kvatlas {

/// How to reach a NATS server or cluster. No secret given here appears in a log or an error.
struct NatsOptions {
  /// One URL such as "nats://127.0.0.1:4222", or several separated by commas. "tls://" asks for TLS.
  std::string url;
  /// Deployments with different namespaces share a broker without seeing each other.
  std::string name_space = "default";

  std::string token;
  std::string user;
  std::string password;
  std::string credentials_file;

  /// Setting any of these asks for TLS. Without a CA file the system's authorities are trusted.
  std::string tls_ca_file;
  std::string tls_cert_file;
  std::string tls_key_file;

  /// Reads KVATLAS_NATS (the URL), KVATLAS_NAMESPACE, and KVATLAS_NATS_ followed by TOKEN, TOKEN_FILE, USER, PASSWORD,
  /// PASSWORD_FILE, CREDENTIALS_FILE, TLS_CA_FILE, TLS_CERT_FILE or TLS_KEY_FILE.
  /// Throws std::runtime_error if a secret's file cannot be read.
  static NatsOptions from_environment();
};

}  // namespace kvatlas
