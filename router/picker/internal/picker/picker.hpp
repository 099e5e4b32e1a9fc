// The endpoint picker of the Gateway API Inference Extension. A gateway shows it each request and its reply, over
// Envoy's ext_proc protocol, and it names the worker. pick.hpp tells the life of one request.
#pragma once

#include <functional>
#include <memory>

#include "base/address.hpp"
#include "net/buffer_budget.hpp"
#include "net/tls.hpp"

namespace kvatlas {

class FrontEnd;
namespace http {
class LoopGroup;
}

struct PickerOptions {
  /// Port 0 takes any free port.
  HostPort listen;
  /// Null to serve without TLS.
  std::shared_ptr<const http::ServerTls> tls;
  /// `max_connections` limits the requests in flight. The timeouts are the gateway's business.
  http::ServerLimits limits;
  bool scores_are_secret = false;
  /// Answers gRPC's health checks, on any thread.
  std::function<bool()> is_ready;
};

/// Create, drain and destroy it from a thread that does not run one of the loops.
class Picker {
 public:
  /// Listens and serves at once. Throws std::runtime_error if the address cannot be bound.
  Picker(http::LoopGroup& loops, FrontEnd& front, http::BufferBudget& buffers, PickerOptions options);
  /// Cuts the requests that are still in flight.
  ~Picker();

  std::uint16_t port() const;
  /// Stops accepting, and waits for the requests in flight. False if some had to be cut off.
  bool drain(Duration timeout);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
