#pragma once

#include <string>

namespace kvatlas {

/// Appends one msgpack value as JSON, so that one reader serves both of Dynamo's encodings. Floats, byte strings and
/// extensions, which no field that we read can hold, become false. Throws DecodeError.
void append_msgpack_as_json(std::string_view msgpack, std::string& json);

}  // namespace kvatlas
