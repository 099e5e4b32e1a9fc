#pragma once

#include <grpcpp/security/server_credentials.h>

#include "net/tls.hpp"

namespace kvatlas::picker {

/// Gives each new connection the latest certificate, or no TLS if `tls` is null.
std::shared_ptr<grpc::ServerCredentials> make_credentials(std::shared_ptr<const http::ServerTls> tls);

}  // namespace kvatlas::picker
