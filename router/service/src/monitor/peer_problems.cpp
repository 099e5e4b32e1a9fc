#include "peer_problems.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas {
namespace {

std::string_view remedy_for(std::string_view outcome) {
  if (outcome == "unanswered") {
    return "Check that NATS lets routers publish to kvatlas.NAMESPACE.snapshot.*, and workers to "
           "kvatlas.NAMESPACE.inbox.*";
  }
  if (outcome == "no_room" || outcome == "busy")
    return "Make the host tier at least twice as large as the longest prompt";
  if (outcome == "missing") return "Only blocks that were computed while it had peers can be lent, so this should pass";
  return "Check that the workers can reach each other's peer ports. The fetching worker's log has the error";
}

}  // namespace

void examine_peers(Report& report) {
  std::map<std::pair<std::string_view, std::string_view>, std::map<std::uint64_t, std::size_t>> families;
  for (const SourceReport& source : report.sources) {
    if (source.has_peers) ++families[{source.key().model, source.key().routing_group}][source.info.peer.family];
  }
  for (SourceReport& source : report.sources) {
    if (!source.has_peers) continue;
    auto& sizes = families[{source.key().model, source.key().routing_group}];
    const auto largest = std::ranges::max_element(sizes, {}, [](const auto& family) { return family.second; });
    if (largest->first != source.info.peer.family) {
      source.problems.push_back(
          {"peers_differ", "it cannot exchange blocks with some workers of its model",
           "Give them the same KVATLAS_FLEET_KEY, model path, revision, engine version and tensor parallelism"});
    }
    for (const auto& [code, verb, outcome] : {std::tuple("cannot_fetch", "to", source.peers.fails_to_fetch),
                                              std::tuple("cannot_lend", "from", source.peers.fails_to_lend)}) {
      if (outcome.empty()) continue;
      source.problems.push_back(
          {code,
           fmt::format("the last fetches {} it ended as {}, so those prompts are computed instead", verb, outcome),
           std::string(remedy_for(outcome)), outcome == "missing"});
    }
  }
}

void examine_roles(Report& report) {
  for (const auto& [group, pools] : report.view->groups) {
    for (const auto& [model, pool] : pools) {
      if (!pool->has_roles) continue;
      const auto serves = [&](Role role) {
        return std::ranges::any_of(
            pool->sources, [&](const FleetSource& source) { return source.role == role && source.in_service(); });
      };
      if (serves(Role::prefill) == serves(Role::decode)) continue;
      const Role missing = serves(Role::prefill) ? Role::decode : Role::prefill;
      const bool fails = !serves(Role::both) && std::ranges::any_of(pool->sources, &FleetSource::needs_partner);
      report.problems.push_back(
          {"role_missing",
           fmt::format("model \"{}\" has no {} worker in service, so {}", model, to_string(missing),
                       fails ? "its requests fail" : "its other workers do both parts"),
           fmt::format("Start one, and register it with the role {}", to_string(missing))});
    }
  }
}

}  // namespace kvatlas
