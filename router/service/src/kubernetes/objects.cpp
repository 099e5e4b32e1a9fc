#include "objects.hpp"

#include <fmt/core.h>

namespace kvatlas::kubernetes {
namespace {

/// Null if the object has no such field.
const Json& field(const Json& object, const char* name) {
  static const Json none;
  const auto found = object.find(name);
  return found == object.end() ? none : *found;
}

std::string address_of(const Json& status, std::string_view family) {
  // The address of a pod that has ended may be another's by now.
  if (field(status, "phase") == "Succeeded" || field(status, "phase") == "Failed") return {};
  for (const Json& entry : field(status, "podIPs")) {
    const std::string address = entry.at("ip");
    if (family.empty() || (family == "ipv6") == (address.find(':') != std::string::npos)) return address;
  }
  return {};
}

Readiness readiness_of(const Json& object) {
  // A pod that is being deleted stays Ready for as long as its probe passes.
  if (!field(object.at("metadata"), "deletionTimestamp").is_null()) return Readiness::terminating;
  for (const Json& condition : field(field(object, "status"), "conditions")) {
    if (field(condition, "type") == "Ready" && field(condition, "status") == "True") return Readiness::ready;
  }
  return Readiness::unready;
}

}  // namespace

Pod Pod::read(const Json& object, std::string_view family) {
  const Json& metadata = object.at("metadata");
  Pod pod{metadata.at("uid"), address_of(field(object, "status"), family), readiness_of(object)};
  // llm-d's charts mark the two halves of a pool in this way.
  const Json& role = field(field(metadata, "labels"), "llm-d.ai/role");
  if (role == "prefill") pod.role = Role::prefill;
  if (role == "decode") pod.role = Role::decode;
  return pod;
}

PodGroup PodGroup::read_pool(const Json& object) {
  const Json& spec = object.at("spec");
  PodGroup group;
  for (const auto& [key, value] : spec.at("selector").at("matchLabels").items())
    group.selector += fmt::format("{}{}={}", group.selector.empty() ? "" : ",", key, value.get<std::string>());
  for (const Json& port : spec.at("targetPorts")) group.ports.push_back(port.at("number"));
  if (group.selector.empty()) throw std::runtime_error("the pool's selector has no labels, and would take every pod");
  return group;
}

}  // namespace kvatlas::kubernetes
