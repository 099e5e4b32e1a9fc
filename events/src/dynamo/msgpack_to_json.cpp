#include "msgpack_to_json.hpp"

#include <fmt/core.h>

#include <iterator>

#include "base/decode_error.hpp"
#include "events/engine/msgpack_reader.hpp"

namespace kvatlas {
namespace {

constexpr int max_depth = 32;

void append_string(std::string_view text, std::string& json) {
  json += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || static_cast<unsigned char>(letter) < ' ') {
      fmt::format_to(std::back_inserter(json), "\\u{:04x}", static_cast<int>(letter));
    } else {
      json += letter;
    }
  }
  json += '"';
}

void append_value(MsgpackReader& reader, int depth, std::string& json) {
  if (depth > max_depth) throw DecodeError(fmt::format("the message nests deeper than {} levels", max_depth));
  if (const auto number = reader.integer()) {
    fmt::format_to(std::back_inserter(json), "{}", *number);
  } else if (const auto text = reader.string()) {
    append_string(*text, json);
  } else if (const auto elements = reader.array()) {
    json += '[';
    for (std::uint32_t i = 0; i < *elements; ++i) {
      if (i > 0) json += ',';
      append_value(reader, depth + 1, json);
    }
    json += ']';
  } else if (const auto pairs = reader.map()) {
    json += '{';
    for (std::uint32_t i = 0; i < *pairs; ++i) {
      if (i > 0) json += ',';
      append_string(MsgpackReader(reader.skip()).string().value_or(""), json);
      json += ':';
      append_value(reader, depth + 1, json);
    }
    json += '}';
  } else {
    const std::string_view other = reader.skip();
    json += other == "\xc0" ? "null" : other == "\xc3" ? "true" : "false";
  }
}

}  // namespace

void append_msgpack_as_json(std::string_view msgpack, std::string& json) {
  MsgpackReader reader(msgpack);
  append_value(reader, 0, json);
}

}  // namespace kvatlas
