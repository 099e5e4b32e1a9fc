// JSON as a tree. The library is slow to compile, so include this in sources and not in headers.
#pragma once

#include <nlohmann/json.hpp>

#include "base/json_text.hpp"

namespace kvatlas {

using Json = nlohmann::json;

/// One line of JSON. Bytes that are not UTF-8 become U+FFFD.
std::string to_text(const Json& json);

}  // namespace kvatlas
