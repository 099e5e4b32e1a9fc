#include "service/serve.hpp"

#include <fmt/core.h>

#include <charconv>

#include "net/socket.hpp"
#include "routing/select/traffic_trace.hpp"

namespace kvatlas {
namespace {

void require(bool holds, const char* text) {
  if (!holds) throw std::invalid_argument(text);
}

void settle_tls(ServeOptions& options) try {
  const http::TlsFiles& files = options.tls;
  require(files.cert_file.empty() == files.key_file.empty(), "--tls-cert-file and --tls-key-file need each other");
  require(files.ca_file.empty() || !files.cert_file.empty(), "--tls-client-ca-file needs --tls-cert-file");
  ServiceOptions& service = options.service;
  if (!files.cert_file.empty()) service.tls = std::make_shared<http::ServerTls>(files);
  service.peer_client = service.engines.client;
  // Siblings have the same settings, so they too want a certificate.
  if (!files.ca_file.empty())
    service.peer_client.tls = {files.cert_file, files.key_file, service.peer_client.tls.ca_file};
} catch (const std::runtime_error& error) {
  throw std::invalid_argument(error.what());
}

void settle_picker(ServeOptions& options) {
  if (options.picker_listen.empty()) return;
  const HostPort& address = options.service.picker_listen.emplace(HostPort::parse(options.picker_listen));
  require(!options.service.proxy.shadow,
          "--shadow cannot be used with --picker-listen, because a gateway would forward");
  if (!options.tls.ca_file.empty() || options.allow_unauthenticated || http::is_loopback(address.host)) return;
  throw std::invalid_argument(fmt::format(
      "{} is not a loopback address, and whoever reaches the picker could learn what is cached and report "
      "false failures; set --tls-client-ca-file, or limit who can reach it and pass --allow-unauthenticated",
      options.picker_listen));
}

void settle_discovery(ServeOptions& options) {
  DiscoveryOptions& discovery = options.discovery;
  const int ways = !discovery.url.empty() + !discovery.selector.empty() + !discovery.pool.empty();
  require(ways <= 1, "give only one of --discover, --discover-pods and --discover-pool");
  require(ways == 0 || !options.model.empty(),
          discovery.url.empty() ? "finding pods needs --model" : "--discover needs --model");
  require(discovery.replay_port == 0 || discovery.events_port != 0,
          "--discover-replay-port needs --discover-events-port");
  require(options.discover_ports.empty() || !discovery.selector.empty(), "--discover-ports needs --discover-pods");
  for (const std::string& text : options.discover_ports) {
    std::uint16_t& port = discovery.ports.emplace_back();
    std::from_chars(text.data(), text.data() + text.size(), port);
    require(port != 0 && std::to_string(port) == text && std::ranges::count(discovery.ports, port) == 1,
            "--discover-ports takes different ports, such as 8000,8001");
  }
  if (discovery.ports.empty()) discovery.ports = {8000};
}

}  // namespace

void settle(ServeOptions& options) {
  ServiceOptions& service = options.service;
  service.listen = HostPort::parse(options.listen);
  settle_tls(options);
  settle_picker(options);
  if (service.access.token.empty() && !options.allow_unauthenticated && !http::is_loopback(service.listen.host)) {
    throw std::invalid_argument(
        fmt::format("{} is not a loopback address, and whoever reaches it could register workers and read the index; "
                    "set KVATLAS_TOKEN or --token-file, or pass --allow-unauthenticated",
                    options.listen));
  }
  require(!service.access.guard_queries || !service.access.token.empty(),
          "--guard-queries needs KVATLAS_TOKEN or --token-file");
  require(service.sync.forget_after >= service.sync.silent_after,
          "--forget-after must not be shorter than --silent-after");
  require(options.workers.empty() || !options.model.empty(), "--workers needs --model");
  settle_discovery(options);
  if (!service.dynamo.subject.empty()) {
    require(!service.nats.url.empty(), "--dynamo-subject needs --nats");
    require(!options.model.empty() && service.engine.block_size != 0,
            "--dynamo-subject needs --model and --block-size, because Dynamo's events carry neither");
  }

  service.engine.kind = parse_engine_kind(options.engine);
  service.dynamo.model = options.model;
  service.dynamo.routing_group = options.routing_group;
  service.dynamo.block_size = service.engine.block_size;
  service.selector.policy = parse_policy(options.policy);
  service.selector.holds_for_caches = !options.no_queue;
  if (options.no_queue) service.queue.timeout = Duration::zero();
  // The other half is left for the requests that do not wait.
  service.queue.max_requests = service.limits.max_connections / 2;
  service.queue.max_bytes = service.limits.max_buffered_bytes / 2;
  service.planner.tokenizer.enabled = !options.no_tokenize;
  service.planner.tokenizer.uses_client_key =
      service.engines.api_key.empty() && (service.proxy.token.empty() || service.picker_listen);
  if (service.access.guard_queries) service.proxy.score_tokens = {service.access.token, service.engines.api_key};
  service.proxy.frozen_timeout = 6 * service.health.timeout;
  service.prefix_key = options.trace_key;
  if (!options.trace_out.empty())
    service.selector.trace = std::make_shared<TrafficTrace>(options.trace_out, options.trace_key);
}

}  // namespace kvatlas
