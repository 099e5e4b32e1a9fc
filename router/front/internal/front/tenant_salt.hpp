#pragma once

#include <string>
#include <string_view>

namespace kvatlas {

/// Returns the cache salt for a value of the trusted header. Every engine accepts it, and no two values share one.
///
/// It is the value itself where that is possible. Otherwise it is "sha256-" and the value's digest in hexadecimal.
std::string tenant_salt(std::string_view header_value);

}  // namespace kvatlas
