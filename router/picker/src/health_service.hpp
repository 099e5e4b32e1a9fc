// Answers health checks. gRPC's built-in service would do, but it starts threads that compete with the picker's for the
// sockets, so that many tokens would have to change threads.
#pragma once

#include "ext_proc.grpc.pb.h"
#include "health.grpc.pb.h"
#include "messages.hpp"

namespace kvatlas::picker {

class HealthService final : public grpc::health::v1::Health::Service {
 public:
  explicit HealthService(std::function<bool()> is_ready) : is_ready_(std::move(is_ready)) {}

 private:
  using Response = grpc::health::v1::HealthCheckResponse;

  grpc::Status Check(grpc::ServerContext*, const grpc::health::v1::HealthCheckRequest* request,
                     Response* response) override {
    const std::string& name = request->service();
    const bool asks_readiness =
        name.empty() || name == "readiness" || name == wire::ExternalProcessor::service_full_name();
    if (!asks_readiness && name != "liveness") return {grpc::NOT_FOUND, "there is no such service"};
    response->set_status(!asks_readiness || is_ready_() ? Response::SERVING : Response::NOT_SERVING);
    return grpc::Status::OK;
  }

  const std::function<bool()> is_ready_;
};

}  // namespace kvatlas::picker
