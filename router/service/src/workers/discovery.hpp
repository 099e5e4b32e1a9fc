// Workers that the router finds for itself, in DNS or among pods.
#pragma once

#include "service/serve.hpp"

namespace kvatlas {

/// Adds each rank of a worker at this address. Rank N reads its events at the options' ports plus `port_offset` plus N.
void add_discovered_ranks(std::vector<WorkerSpec>& specs, const WorkerSpec& worker, const std::string& address,
                          const DiscoveryOptions& options, std::uint32_t port_offset = 0);
/// Replaces the workers of that origin. One that is refused is shown as a problem.
void register_discovered(Service& service, Registry::Origin origin, const std::vector<WorkerSpec>& specs);

/// Makes each address of a name a worker, with its address and HTTP port for an id. While the name service gives no
/// answer, the workers stay as they are.
void discover_in_dns(Service& service, const DiscoveryOptions& options, const WorkerSpec& defaults);

}  // namespace kvatlas
