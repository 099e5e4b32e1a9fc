#include "credentials.hpp"

#include <grpc/grpc_security.h>

namespace kvatlas::picker {
namespace {

/// gRPC's own watcher of files would take a new certificate with the old key, and then refuse every connection. This
/// asks the ServerTls instead, which has checked them. gRPC offers that only in its C interface.
class RenewedCredentials final : public grpc::ServerCredentials {
 public:
  explicit RenewedCredentials(std::shared_ptr<const http::ServerTls> tls) : tls_(std::move(tls)) {}

  void SetAuthMetadataProcessor(const std::shared_ptr<grpc::AuthMetadataProcessor>&) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    const auto of_clients = tls_->checks_clients() ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                                   : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE;
    grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(of_clients, fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  /// gRPC calls it before each handshake.
  static grpc_ssl_certificate_config_reload_status fetch(void* self, grpc_ssl_server_certificate_config** config) {
    auto& credentials = *static_cast<RenewedCredentials*>(self);
    const auto material = credentials.tls_->current();
    const std::lock_guard lock(credentials.mutex_);
    if (std::exchange(credentials.given_, material) == material) return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    const grpc_ssl_pem_key_cert_pair identity{material->key.c_str(), material->chain.c_str()};
    // gRPC insists on some authority, even where it asks no client for a certificate.
    const std::string& authorities = material->authorities.empty() ? material->chain : material->authorities;
    *config = grpc_ssl_server_certificate_config_create(authorities.c_str(), &identity, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const std::shared_ptr<const http::ServerTls> tls_;
  std::mutex mutex_;
  std::shared_ptr<const http::TlsMaterial> given_;
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> make_credentials(std::shared_ptr<const http::ServerTls> tls) {
  return tls ? std::make_shared<RenewedCredentials>(std::move(tls)) : grpc::InsecureServerCredentials();
}

}  // namespace kvatlas::picker
