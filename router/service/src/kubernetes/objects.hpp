// What discovery reads of a Pod and of an InferencePool. Each throws Json::exception if the object is malformed.
#pragma once

#include "base/json.hpp"
#include "routing/readiness.hpp"
#include "routing/role.hpp"

namespace kvatlas::kubernetes {

struct Pod {
  /// `family` is "ipv4", "ipv6", or empty for the pod's first address.
  static Pod read(const Json& object, std::string_view family);

  std::string uid;
  /// Empty while it has none of that family, and once its containers have ended for good.
  std::string address;
  Readiness readiness = Readiness::unready;
  Role role = Role::both;

  friend bool operator==(const Pod&, const Pod&) = default;
};

/// Which pods are workers, and where they listen.
struct PodGroup {
  static PodGroup read_pool(const Json& object);

  /// Such as "app=vllm,tier=a".
  std::string selector;
  std::vector<std::uint16_t> ports;

  friend bool operator==(const PodGroup&, const PodGroup&) = default;
};

}  // namespace kvatlas::kubernetes
