#include "service/serve.hpp"

#include <algorithm>
#include <thread>

#include "tools/cli/nats_flags.hpp"

namespace kvatlas {
namespace {

/// More loops than this only contend for the selector.
constexpr unsigned max_default_threads = 8;
constexpr double least_time_s = 0.01;

void declare_workers(cli::Command& command, ServeOptions& options) {
  ServiceOptions& service = options.service;
  command.heading("Workers (those that publish to NATS need none of this)");
  command
      .option("--workers", options.workers, "ID[:RANK]=ADDRESS,...",
              "Each worker's URL, ZMQ event endpoint, replay endpoint and role, any of them, joined by +")
      .comma_separated();
  command.option("--model", options.model, "NAME", "The model of the workers that are named or found here");
  command.option("--routing-group", options.routing_group, "NAME", "Their routing group");
  command.option("--engine", options.engine, "NAME", "Their engine").choices({"vllm", "sglang", "trtllm"});
  command
      .option("--block-size", service.engine.block_size, "N",
              "Their tokens in a block; learnt from ZMQ events if left out")
      .range(1, max_block_size);
  command.option("--bind-events", service.bound_endpoints, "ZMQ", "Listen here for engines whose topic is kv@ID@MODEL")
      .comma_separated();
  command.option("--dynamo-subject", service.dynamo.subject, "SUBJECT",
                 "Read Dynamo workers' events from this NATS subject");
  DiscoveryOptions& discovery = options.discovery;
  command.option("--discover", discovery.url, "URL", "Use each address of this URL's host name as a worker");
  command.option("--discover-interval", discovery.interval, "TIME", "How often to resolve it").range(least_time_s);
  command.option("--discover-pods", discovery.selector, "SELECTOR",
                 "Or use the pods with these labels, such as app=vllm");
  command.option("--discover-ports", options.discover_ports, "PORT,...", "Their HTTP ports; by default 8000")
      .comma_separated();
  command.option("--discover-pool", discovery.pool, "NAME", "Or use the pods and ports of this InferencePool");
  command.option("--discover-namespace", discovery.name_space, "NAME", "The pods' namespace; by default the router's");
  command
      .option("--discover-family", discovery.family, "NAME",
              "Which address of a dual-stack pod to use; by default its first")
      .choices({"ipv4", "ipv6"});
  command.option("--service-account-dir", discovery.account, "FOLDER",
                 "Holds the API server's token, ca.crt and namespace");
  command.option("--discover-events-port", discovery.events_port, "PORT", "The ZMQ event port of discovered workers");
  command.option("--discover-replay-port", discovery.replay_port, "PORT", "Their ZMQ replay port");
  command.option("--discover-ranks", discovery.ranks, "N", "Their data-parallel ranks, on consecutive ports")
      .range(1, max_ranks_a_worker);
  command.option("--health-interval", service.health.interval, "TIME", "Between health checks").range(least_time_s);
  command.option("--health-timeout", service.health.timeout, "TIME", "When a health check has failed")
      .range(least_time_s);
  command.option("--silent-after", service.sync.silent_after, "TIME", "When a quiet worker needs its URL to answer")
      .range(1.5);
  command.option("--forget-after", service.sync.forget_after, "TIME", "When its blocks are forgotten").range(1.5);
  command
      .option("--dynamo-forget-after", service.dynamo.forget_after, "TIME", "When a quiet Dynamo worker is forgotten")
      .range(1);
}

void declare_routing(cli::Command& command, ServeOptions& options) {
  ServiceOptions& service = options.service;
  ProxyOptions& proxy = service.proxy;
  command.heading("Routing and proxy");
  command.option("--policy", options.policy, "NAME", "How a worker is chosen").choices(policy_names());
  command.option("--reservation-ttl", service.selector.reservation_ttl, "TIME", "When an abandoned reservation ends")
      .range(least_time_s);
  command.option("--tokenizer-url", service.planner.tokenizer.url, "URL",
                 "A server with /tokenize, in place of the workers");
  command.option("--tokenizer-timeout", service.planner.tokenizer.timeout, "TIME", "For each started MiB of prompt")
      .range(least_time_s);
  command.flag("--no-tokenize", options.no_tokenize, "Route text and chat on the history of their text alone");
  command.option("--max-retries", service.planner.max_retries, "N",
                 "How often a failed request goes to another worker");
  command.option("--reply-timeout", proxy.reply_timeout, "TIME", "When a quiet worker has failed a request")
      .range(least_time_s);
  command.option("--pass-route", proxy.pass_routes, "PATH", "A further engine route to pass on").comma_separated();
  command.option("--group-header", service.tenant_headers.group, "NAME",
                 "Trust this header to select the routing group");
  command.option("--salt-header", service.tenant_headers.salt, "NAME", "Trust this header to set the cache salt");
  command.flag("--shadow", proxy.shadow, "Score requests under /v1/ without forwarding them");
  command.option("--trace-out", options.trace_out, "FILE",
                 "Append the traffic as a Mooncake-format trace without text");
  command.secret("--trace-key", options.trace_key, "Holds the key of its hashes and of the request log's");
  command.option("--decision-log", service.decision_log, "FILE", "Append each decision as JSON; - for standard output");
  command.option("--request-log", service.request_log, "FILE", "Append each finished request as JSON; - as above");
}

void declare_queue(cli::Command& command, ServeOptions& options) {
  ServiceOptions& service = options.service;
  command.heading("Queue");
  command.flag("--no-queue", options.no_queue, "Send every request at once, also when the caches are overcommitted");
  command.option("--queue-timeout", service.queue.timeout, "TIME", "The longest that a request waits");
  command.option("--priority-header", service.tenant_headers.priority, "NAME",
                 "Trust this header's integer to order the queue; the lowest goes first");
  command.option("--max-worker-requests", service.selector.max_worker_requests, "N",
                 "Cap each rank's unfinished requests; 0 for no cap");
}

void declare_access(cli::Command& command, ServeOptions& options) {
  ServiceOptions& service = options.service;
  command.heading("Access");
  command.secret("--token", service.access.token,
                 "Holds the bearer token for changing or listing; or set KVATLAS_TOKEN");
  command.flag("--guard-queries", service.access.guard_queries,
               "Ask for it on /query, /query_by_hash, /select and /metrics too");
  command.secret("--proxy-token", service.proxy.token, "Holds the bearer token for /v1/; or set KVATLAS_PROXY_TOKEN");
  command.flag("--allow-unauthenticated", options.allow_unauthenticated, "Listen beyond loopback without a token");
  command.secret("--engine-api-key", service.engines.api_key, "Holds the engines' key; or set KVATLAS_ENGINE_API_KEY");
  command.option("--engine-ca-file", service.engines.client.tls.ca_file, "FILE", "The authority of HTTPS workers");
  command.option("--tls-cert-file", options.tls.cert_file, "FILE", "Serve TLS with this certificate and its chain");
  command.option("--tls-key-file", options.tls.key_file, "FILE", "The certificate's key");
  command.option("--tls-client-ca-file", options.tls.ca_file, "FILE",
                 "Admit only clients that this authority certifies");
}

void declare_limits(cli::Command& command, ServiceOptions& service) {
  const auto limit = [&](const char* name, std::size_t& value, const char* help) {
    command.option(name, value, std::string_view(name).ends_with("-bytes") ? "SIZE" : "N", help).range(1);
  };
  http::ServerLimits& server = service.limits;
  command.heading("Limits");
  limit("--max-connections", server.max_connections, "Client connections");
  limit("--max-head-bytes", server.max_head_bytes, "A request's line and headers");
  limit("--max-body-bytes", server.max_body_bytes, "A request's body");
  limit("--max-buffered-bytes", server.max_buffered_bytes, "All bodies in memory");
  command.option("--client-timeout", server.client_timeout, "TIME", "When a slow client is cut off")
      .range(least_time_s);
  command.option("--idle-timeout", server.idle_timeout, "TIME", "When an idle connection is closed")
      .range(least_time_s);
  limit("--max-tokens", service.planner.max_tokens, "Tokens in a prompt");
  limit("--max-reservations", service.selector.max_reservations, "Reservations held by id");
  limit("--max-workers", service.catalog.max_sources, "Workers, counting each rank");
  limit("--max-models", service.catalog.max_models, "Pairs of model and routing group");
  limit("--max-index-bytes", service.catalog.max_index_bytes, "The index; beyond it the coldest blocks are forgotten");
  limit("--max-history-bytes", service.selector.max_history_bytes, "The history of routed prompts");
  limit("--max-orphan-blocks", service.catalog.max_orphan_blocks, "A worker's blocks that wait for their parent");
  limit("--max-recoveries", service.sync.max_concurrent_recoveries, "Snapshots fetched at once");
  limit("--max-snapshot-bytes", service.sync.max_snapshot_bytes, "One snapshot");
  limit("--max-held-bytes", service.sync.max_held_bytes, "A worker's batches that wait for its snapshot");
}

void declare_serve_options(cli::Command& command, ServeOptions& options) {
  ServiceOptions& service = options.service;
  service.threads = std::clamp(std::thread::hardware_concurrency(), 1U, max_default_threads);
  command.service({"workers"});
  command.option("--listen", options.listen, "HOST:PORT", "Where to serve HTTP");
  command.option("--picker-listen", options.picker_listen, "HOST:PORT",
                 "Where to serve a gateway as its endpoint picker");
  command.option("--threads", service.threads, "N", "Threads that serve HTTP; half as many apply events").range(1, 256);
  command.option("--models", service.sync.models, "NAME,...", "Follow only these models").comma_separated();
  command.option("--peers", service.peers, "URL,...", "Sibling replicas, which share drains and ZMQ workers' blocks")
      .comma_separated();
  command.option("--ready-timeout", service.ready_timeout, "TIME", "How long /ready waits for the first sync");
  command.option("--stop-delay", options.stop_delay, "TIME",
                 "After SIGTERM, go on serving this long with /ready failing");
  command.option("--drain-timeout", options.drain_timeout, "TIME", "Then wait this long for requests in flight");
  cli::add_nats_flags(command, service.nats,
                      "The broker, or several separated by commas; none is needed for ZMQ workers");
  declare_workers(command, options);
  declare_routing(command, options);
  declare_queue(command, options);
  declare_access(command, options);
  declare_limits(command, service);
}

const cli::Registration registration(
    "serve", "Index the workers' caches and route requests", [](cli::Command& command) {
      auto& options = command.state<ServeOptions>();
      declare_serve_options(command, options);
      command.footer(
          "Each flag can also be set as KVATLAS_LIKE_THIS, or as like_this in the file.\n"
          "TIME is like 250ms, 30s or 5m, and SIZE like 4096, 64MiB or 2GB.\n\n"
          "Examples:\n"
          "  kvatlas serve --nats nats://127.0.0.1:4222\n"
          "  kvatlas serve --model qwen --workers a=http://10.0.0.1:8000+tcp://10.0.0.1:5557");
      command.run([&options, &command] {
        options.config_path = command.config_path();
        return serve(std::move(options));
      });
    });

}  // namespace
}  // namespace kvatlas
