#include "indexer/query/json_body.hpp"

#include <fmt/core.h>

namespace kvatlas::api {
namespace {

/// The most fields in a body, and the most strings in one field. Each takes far more memory than its text.
constexpr std::size_t max_entries = 65536;
constexpr std::size_t usual_fields = 8;

[[noreturn]] void refuse(std::string_view name, std::string_view expected) {
  throw RequestError(400, fmt::format("{} must be {}", name, expected));
}

void check_entries(std::string_view name, std::size_t count, std::size_t most = max_entries) {
  if (count > most) throw RequestError(413, fmt::format("{} has more than {} entries", name, most));
}

JsonReader reader_of(std::string_view json) { return {json, JsonReader::Dialect::strict}; }

/// Refuses the field unless the reader's next value starts with `first`.
JsonReader& expecting(JsonReader& reader, char first, std::string_view name, std::string_view expected) {
  if (reader.peek() != first) refuse(name, expected);
  return reader;
}

}  // namespace

JsonBody::JsonBody(std::string_view body) {
  JsonReader reader = JsonReader::of_body(body, JsonReader::Dialect::strict);
  fields_.reserve(usual_fields);
  reader.each_member([&](std::string_view name, const char* key) {
    if (name.data() != key + 1) name = unescaped_.emplace_front(name);
    reader.peek();
    const char* start = reader.position();
    if (name != "token_ids" || !reader.try_tokens(tokens_)) reader.skip();
    fields_.push_back({name, {start, reader.position()}});
    check_entries("the body", fields_.size());
  });
  reader.finish();
}

std::string_view JsonBody::find(std::string_view name) const {
  std::string_view found;
  for (const Field& field : fields_) {
    if (field.name != name) continue;
    if (!found.empty()) throw RequestError(400, fmt::format("{} is given twice", name));
    found = field.json;
  }
  return found == "null" ? std::string_view() : found;
}

bool JsonBody::has(std::string_view name) const { return !find(name).empty(); }

void JsonBody::require(std::string_view name) const {
  if (!has(name)) throw RequestError(400, fmt::format("{} is missing", name));
}

std::string_view JsonBody::text(std::string_view name, std::string_view fallback) const {
  const std::string_view json = find(name);
  if (json.empty()) return fallback;
  if (!json.starts_with('"')) refuse(name, "a string");
  if (json.find('\\') == std::string_view::npos) return json.substr(1, json.size() - 2);
  return unescaped_.emplace_front(reader_of(json).string());
}

std::string_view JsonBody::required_text(std::string_view name) const {
  require(name);
  const std::string_view value = text(name);
  if (value.empty()) refuse(name, "a string that is not empty");
  return value;
}

bool JsonBody::truth(std::string_view name, bool fallback) const {
  const std::string_view json = find(name);
  if (json.empty()) return fallback;
  if (json != "true" && json != "false") refuse(name, "true or false");
  return json == "true";
}

std::optional<std::uint32_t> JsonBody::number(std::string_view name, std::uint32_t least, std::uint32_t most) const {
  const std::string_view json = find(name);
  if (json.empty()) return std::nullopt;
  const auto value = reader_of(json).integer();
  if (!value || *value < least || *value > most) refuse(name, fmt::format("an integer from {} to {}", least, most));
  return static_cast<std::uint32_t>(*value);
}

WorkerId JsonBody::worker_id(std::string_view name) const {
  require(name);
  const std::string_view json = find(name);
  if (json.starts_with('"')) return {reader_of(json).string(), false};
  if (!reader_of(json).integer(true)) refuse(name, "a string or an integer of up to 64 bits");
  return {std::string(json == "-0" ? "0" : json), true};
}

std::span<const Token> JsonBody::tokens() const {
  const std::string_view json = find("token_ids");
  if (!json.empty() && tokens_.empty()) {
    JsonReader reader = reader_of(json);
    expecting(reader, '[', "token_ids", "an array of integers").tokens("token_ids", tokens_);
  }
  return tokens_;
}

std::vector<LocalHash> JsonBody::hashes(std::string_view name, std::size_t most) const {
  std::vector<LocalHash> hashes;
  const std::string_view json = find(name);
  if (json.empty()) return hashes;
  // A vector that grew would hold its old and its new memory at once.
  hashes.reserve(std::min(json.size() / 2, most));
  JsonReader reader = reader_of(json);
  expecting(reader, '[', name, "an array of integers").each_element([&] {
    const auto value = reader.integer(true);
    if (!value) refuse(fmt::format("{}[{}]", name, hashes.size()), "a 64-bit integer");
    if (hashes.size() == most) {
      throw RequestError(413, fmt::format("{} has more than the {} entries that --max-tokens allows", name, most));
    }
    hashes.push_back(static_cast<LocalHash>(*value));
  });
  return hashes;
}

std::optional<std::vector<std::string>> JsonBody::texts(std::string_view name) const {
  constexpr std::string_view expected = "an array of strings";
  if (!has(name)) return std::nullopt;
  std::vector<std::string> texts;
  JsonReader reader = reader_of(find(name));
  expecting(reader, '[', name, expected).each_element([&] {
    texts.push_back(expecting(reader, '"', name, expected).string());
    check_entries(name, texts.size());
  });
  return texts;
}

std::map<std::string, std::string> JsonBody::texts_by_key(std::string_view name) const {
  constexpr std::string_view expected = "an object of strings";
  std::map<std::string, std::string> texts;
  if (!has(name)) return texts;
  JsonReader reader = reader_of(find(name));
  expecting(reader, '{', name, expected).each_member([&](std::string_view key, const char*) {
    texts.emplace(key, expecting(reader, '"', name, expected).string());
    check_entries(name, texts.size());
  });
  return texts;
}

std::string_view JsonBody::object(std::string_view name) const {
  require(name);
  const std::string_view json = find(name);
  if (!json.starts_with('{')) refuse(name, "an object");
  return json;
}

}  // namespace kvatlas::api
