// Turns a user's small file, such as a secret or a configuration, into text. For files of any size, see
// line_reader.hpp.
#pragma once

#include <optional>

#include "base/text.hpp"

namespace kvatlas {

/// Returns the whole file without its byte-order mark, or nothing if it is larger than `max_bytes`. Throws
/// std::system_error. The bytes are never decompressed or converted, because a secret may start with any bytes.
std::optional<std::string> read_text_file(const std::string& path, std::size_t max_bytes);

}  // namespace kvatlas
