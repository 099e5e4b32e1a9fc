#pragma once

#include "service/service.hpp"

namespace kvatlas {

/// Workers that are found by resolving a name, or by watching pods.
struct DiscoveryOptions {
  /// At most one of these three is set: a URL such as http://name:8000, a label selector, or an InferencePool's name.
  std::string url;
  std::string selector;
  std::string pool;
  bool finds_pods() const { return !selector.empty() || !pool.empty(); }

  /// For a name.
  Duration interval = std::chrono::seconds(2);

  /// For pods. A pool has ports of its own, and the namespace is by default the account's.
  std::vector<std::uint16_t> ports;
  std::string name_space;
  /// "ipv4", "ipv6", or empty for each pod's first address.
  std::string family;
  std::string account = "/var/run/secrets/kubernetes.io/serviceaccount";

  /// Rank N uses these ports plus N, as the engines do. 0 stands for none.
  std::uint16_t events_port = 0;
  std::uint16_t replay_port = 0;
  std::uint32_t ranks = 1;
};

struct ServeOptions {
  ServiceOptions service;
  std::string listen = "127.0.0.1:8090";
  std::string picker_listen;
  http::TlsFiles tls;
  bool allow_unauthenticated = false;
  std::string config_path;
  Duration stop_delay{};
  Duration drain_timeout = std::chrono::seconds(25);

  std::string policy = "default";
  bool no_queue = false;
  bool no_tokenize = false;
  std::string trace_out;
  std::string trace_key;

  /// What workers from flags, the file, discovery and Dynamo have unless they say otherwise.
  std::string model;
  std::string routing_group = "default";
  std::string engine = "vllm";
  std::vector<std::string> workers;
  DiscoveryOptions discovery;
  std::vector<std::string> discover_ports;
};

/// Checks the options against each other and fills in `service`. Throws std::invalid_argument.
void settle(ServeOptions& options);

/// Serves until SIGTERM or SIGINT, and returns the exit status.
int serve(ServeOptions options);

}  // namespace kvatlas
