// How an operator names workers.
#pragma once

#include <kvatlas/events/source.hpp>

#include <vector>

#include "events/engine/engine_options.hpp"
#include "routing/readiness.hpp"
#include "routing/role.hpp"
#include "transport/zmq/engine_address.hpp"

namespace kvatlas {

inline constexpr std::uint32_t max_ranks_a_worker = 1024;

/// One rank of a worker.
struct WorkerSpec {
  SourceKey key;
  bool integer_id = false;
  /// Without an endpoint, its events come over NATS or not at all.
  EngineAddress events;
  EngineOptions engine;
  std::string url;
  std::optional<std::vector<std::string>> adapters;
  Role role = Role::both;
  std::uint32_t bootstrap_port = default_bootstrap_port;
  Readiness readiness = Readiness::ready;
  /// A pod that takes over another's name has another of these, and none of its blocks.
  std::string pod_uid;

  friend bool operator==(const WorkerSpec&, const WorkerSpec&) = default;
};

/// Throws std::invalid_argument, naming the field.
void validate(const WorkerSpec& spec);

/// Some or all of the sources with one worker id.
struct WorkerFilter {
  std::string worker;
  std::optional<std::string> model;
  std::optional<std::string> routing_group;
  std::optional<std::uint32_t> dp_rank;

  bool matches(const SourceKey& key) const {
    return key.worker == worker && (!model || *model == key.model) &&
           (!routing_group || *routing_group == key.routing_group) && (!dp_rank || *dp_rank == key.dp_rank);
  }
};

/// Such as `worker "7" of model "m"`, with the rank and the routing group unless they are the default ones.
std::string describe(const SourceKey& key);

}  // namespace kvatlas
