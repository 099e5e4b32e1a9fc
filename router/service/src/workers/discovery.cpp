#include "discovery.hpp"

#include <fmt/core.h>

#include "net/socket.hpp"

namespace kvatlas {

void add_discovered_ranks(std::vector<WorkerSpec>& specs, const WorkerSpec& worker, const std::string& address,
                          const DiscoveryOptions& options, std::uint32_t port_offset) {
  for (std::uint32_t rank = 0; rank < options.ranks; ++rank) {
    const auto endpoint = [&](std::uint16_t port) {
      return port == 0 ? ""
                       : "tcp://" + HostPort{address, static_cast<std::uint16_t>(port + port_offset + rank)}.text();
    };
    WorkerSpec& spec = specs.emplace_back(worker);
    spec.key.dp_rank = rank;
    spec.events.endpoint = endpoint(options.events_port);
    spec.events.replay_endpoint = endpoint(options.replay_port);
  }
}

void register_discovered(Service& service, Registry::Origin origin, const std::vector<WorkerSpec>& specs) {
  const std::vector<std::string> errors = service.registry().replace_all(origin, specs);
  service.set_problem(
      {"discovered_worker_refused", errors.empty() ? "" : errors.front(), "Check the --discover flags and the limits"});
}

void discover_in_dns(Service& service, const DiscoveryOptions& options, const WorkerSpec& defaults) {
  const Url url = Url::parse(options.url);
  Problem failed{"discovery_failed", "", "Check the name in --discover"};
  try {
    std::vector<WorkerSpec> specs;
    for (const std::string& address : http::resolve(url.address.host)) {
      WorkerSpec worker = defaults;
      worker.key.worker = HostPort{address, url.address.port}.text();
      worker.url = fmt::format("{}://{}{}", url.tls ? "https" : "http", worker.key.worker, url.path);
      add_discovered_ranks(specs, worker, address, options);
    }
    if (specs.empty()) failed.cause = fmt::format("the name {} has no address", url.address.host);
    register_discovered(service, Registry::Origin::dns, specs);
  } catch (const std::runtime_error& error) {
    failed.cause = error.what();
  }
  service.set_problem(std::move(failed));
}

}  // namespace kvatlas
