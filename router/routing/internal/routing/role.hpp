// A worker's part where prefill and decode run on different workers.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kvatlas {

enum class Role : std::uint8_t { both, prefill, decode };

inline constexpr std::array<std::string_view, 3> role_names{"both", "prefill", "decode"};
constexpr std::string_view to_string(Role role) { return role_names.at(static_cast<std::size_t>(role)); }
/// Throws std::invalid_argument, listing the names.
Role parse_role(std::string_view name);

/// Where SGLang's prefill workers meet their decode workers, unless they are told otherwise.
inline constexpr std::uint16_t default_bootstrap_port = 8998;

}  // namespace kvatlas
