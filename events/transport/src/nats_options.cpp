#include <kvatlas/transport/nats_options.hpp>

#include "base/environment.hpp"

namespace kvatlas {

NatsOptions NatsOptions::from_environment() {
  return {
      .url = environment_or("KVATLAS_NATS"),
      .name_space = environment_or("KVATLAS_NAMESPACE", "default"),
      .token = secret_from_environment("KVATLAS_NATS_TOKEN"),
      .user = environment_or("KVATLAS_NATS_USER"),
      .password = secret_from_environment("KVATLAS_NATS_PASSWORD"),
      .credentials_file = environment_or("KVATLAS_NATS_CREDENTIALS_FILE"),
      .tls_ca_file = environment_or("KVATLAS_NATS_TLS_CA_FILE"),
      .tls_cert_file = environment_or("KVATLAS_NATS_TLS_CERT_FILE"),
      .tls_key_file = environment_or("KVATLAS_NATS_TLS_KEY_FILE"),
  };
}

}  // namespace kvatlas
