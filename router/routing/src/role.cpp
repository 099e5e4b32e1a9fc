#include "routing/role.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

namespace kvatlas {

Role parse_role(std::string_view name) {
  const auto* const found = std::ranges::find(role_names, name);
  if (found != role_names.end()) return static_cast<Role>(found - role_names.begin());
  throw std::invalid_argument(fmt::format("the role '{:.64}' is unknown; use prefill, decode or both", name));
}

}  // namespace kvatlas
