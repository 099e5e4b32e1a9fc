// A broker, a router and some mock engines, as processes on loopback.
#pragma once

#include <list>

#include "net/blocking_client.hpp"
#include "routing/select/decision.hpp"
#include "tools/demo/child.hpp"

namespace kvatlas::demo {

inline constexpr std::string_view model_name = "demo";

struct ClusterOptions {
  std::uint32_t workers = 8;
  std::uint64_t cache_tokens = 1 << 20;
  std::uint32_t block_size = 16;
};

/// The user asked to stop.
class Interrupted : public std::runtime_error {
 public:
  Interrupted() : std::runtime_error("the demo was interrupted") {}
};

/// The workers are named by their numbers, from 0.
class Cluster {
 public:
  /// Returns once the router is in sync with every worker. The router writes its traffic to `trace_out`, if it is set.
  Cluster(const ClusterOptions& options, PolicyKind policy, const std::string& trace_out);
  ~Cluster();

  const Url& router() const { return router_; }
  const std::vector<Url>& engines() const { return engines_; }

  /// Returns once the router's index has every event of this worker, which must be idle. One thread at a time may call
  /// it.
  void await_events(std::size_t worker);
  /// Throws std::runtime_error if a process has ended.
  void check_running();

 private:
  void await(std::string_view what, const std::function<bool()>& condition);

  std::list<Child> children_;
  Url router_;
  std::vector<Url> engines_;
  http::BlockingClient client_;
};

}  // namespace kvatlas::demo
