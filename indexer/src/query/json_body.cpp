#include "indexer/query/json_body.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include "base/json_text.hpp"
#include "base/text.hpp"
#include "indexer/query/token_scan.hpp"

namespace kvatlas::api {
namespace {

namespace dom = simdjson::dom;

static_assert(json_padding >= simdjson::SIMDJSON_PADDING && json_padding >= token_scan_padding);

/// A thread keeps its buffers for the next request, unless a body was larger than this.
constexpr std::size_t max_kept_body_bytes = 4 << 20;
constexpr std::string_view token_key = "\"token_ids\"";

[[noreturn]] void refuse(std::string_view name, std::string_view expected) {
  throw RequestError(400, fmt::format("{} must be {}", name, expected));
}

template <typename T>
T as(dom::element element, std::string_view name, std::string_view expected) {
  T value{};
  if (element.get(value) != simdjson::SUCCESS) refuse(name, expected);
  return value;
}

}  // namespace

struct JsonBody::Workspace {
  dom::parser parser;
  dom::object root;
  std::size_t body_bytes = 0;
  /// Only ever grows, so that it is not zeroed for each request.
  std::vector<Token> tokens;
  std::optional<std::size_t> scanned_tokens;
  std::string rest;

  static Workspace& of_this_thread() {
    thread_local Workspace workspace;
    return workspace;
  }

  void make_room(std::size_t count) {
    if (tokens.size() < count) tokens.resize(count);
  }

  /// Scans the token array and has simdjson parse all the rest. False if the body is not plain enough for that.
  bool parse_around_tokens(std::string_view body) {
    const std::size_t key = body.find(token_key);
    if (key == std::string_view::npos) return false;
    const std::size_t open = body.find_first_not_of(": ", key + token_key.size());
    if (open == std::string_view::npos || body[open] != '[') return false;
    const std::string_view list = body.substr(open + 1);
    make_room(token_scan_room(list.size()));
    const auto scan = scan_tokens(list, tokens.data());
    if (!scan) return false;

    rest.assign(body.substr(0, open + 1)).append(list.substr(scan->bytes));
    // With no escapes and no second key of that name, a top-level token_ids can only be the one that was scanned.
    if (rest.find('\\') != std::string::npos || rest.rfind(token_key) != key) return false;
    rest.reserve(rest.size() + simdjson::SIMDJSON_PADDING);
    if (parser.parse(rest).get(root) != simdjson::SUCCESS || root["token_ids"].error()) return false;
    scanned_tokens = scan->count;
    return true;
  }

  void parse(std::string_view body) {
    body_bytes = body.size();
    scanned_tokens.reset();
    body = without_byte_order_mark(body);
    if (parse_around_tokens(body)) return;
    const auto error = parser.parse(body.data(), body.size(), false).get(root);
    if (error == simdjson::SUCCESS) return;
    release_if_large();
    if (error == simdjson::INCORRECT_TYPE || error == simdjson::EMPTY) refuse("the body", "a JSON object");
    if (error == simdjson::NUMBER_ERROR) throw RequestError(400, "a number in the body is malformed or beyond 64 bits");
    if (error == simdjson::DEPTH_ERROR) {
      throw RequestError(400, fmt::format("the body is nested more than {} deep", simdjson::DEFAULT_MAX_DEPTH));
    }
    throw RequestError(400, fmt::format("the body is not valid JSON: {}", simdjson::error_message(error)));
  }

  void release_if_large() {
    if (body_bytes > max_kept_body_bytes) *this = Workspace();
  }

  std::optional<dom::element> find(std::string_view name) const {
    std::optional<dom::element> found;
    for (const auto [key, value] : root) {
      if (key != name) continue;
      if (found) throw RequestError(400, fmt::format("{} is given twice", name));
      found = value;
    }
    return found && !found->is_null() ? found : std::nullopt;
  }
};

JsonBody::JsonBody(std::string_view body) : workspace_(Workspace::of_this_thread()) { workspace_.parse(body); }

JsonBody::~JsonBody() { workspace_.release_if_large(); }

bool JsonBody::has(std::string_view name) const { return workspace_.find(name).has_value(); }

void JsonBody::require(std::string_view name) const {
  if (!has(name)) throw RequestError(400, fmt::format("{} is missing", name));
}

std::string_view JsonBody::text(std::string_view name, std::string_view fallback) const {
  const auto field = workspace_.find(name);
  return field ? as<std::string_view>(*field, name, "a string") : fallback;
}

std::string_view JsonBody::required_text(std::string_view name) const {
  require(name);
  const std::string_view value = text(name);
  if (value.empty()) refuse(name, "a string that is not empty");
  return value;
}

bool JsonBody::truth(std::string_view name, bool fallback) const {
  const auto field = workspace_.find(name);
  return field ? as<bool>(*field, name, "true or false") : fallback;
}

std::optional<std::uint32_t> JsonBody::number(std::string_view name, std::uint32_t least, std::uint32_t most) const {
  const auto field = workspace_.find(name);
  if (!field) return std::nullopt;
  std::uint64_t value = 0;
  if (field->get(value) != simdjson::SUCCESS || value < least || value > most) {
    refuse(name, fmt::format("an integer from {} to {}", least, most));
  }
  return static_cast<std::uint32_t>(value);
}

WorkerId JsonBody::worker_id(std::string_view name) const {
  require(name);
  const dom::element field = *workspace_.find(name);
  if (field.is_uint64() || field.is_int64()) return {simdjson::minify(field), true};
  return {std::string(as<std::string_view>(field, name, "a string or an integer")), false};
}

std::span<const Token> JsonBody::tokens() const {
  const auto field = workspace_.find("token_ids");
  if (!field) return {};
  if (workspace_.scanned_tokens) return {workspace_.tokens.data(), *workspace_.scanned_tokens};
  const auto array = as<dom::array>(*field, "token_ids", "an array of integers");
  workspace_.make_room(workspace_.body_bytes / 2);
  std::size_t count = 0;
  for (const dom::element element : array) {
    std::uint64_t value = 0;
    if (element.get(value) != simdjson::SUCCESS || value > std::numeric_limits<Token>::max()) {
      refuse(fmt::format("token_ids[{}]", count), "an integer from 0 to 4294967295");
    }
    workspace_.tokens[count++] = static_cast<Token>(value);
  }
  return {workspace_.tokens.data(), count};
}

std::vector<LocalHash> JsonBody::hashes(std::string_view name) const {
  std::vector<LocalHash> hashes;
  const auto field = workspace_.find(name);
  if (!field) return hashes;
  const auto array = as<dom::array>(*field, name, "an array of integers");
  hashes.reserve(array.size());
  for (const dom::element element : array) {
    std::uint64_t value = 0;
    if (element.get(value) != simdjson::SUCCESS) {
      if (!element.is_int64()) refuse(fmt::format("{}[{}]", name, hashes.size()), "a 64-bit integer");
      value = static_cast<std::uint64_t>(element.get_int64().value_unsafe());
    }
    hashes.push_back(static_cast<LocalHash>(value));
  }
  return hashes;
}

std::optional<std::vector<std::string>> JsonBody::texts(std::string_view name) const {
  const auto field = workspace_.find(name);
  if (!field) return std::nullopt;
  std::vector<std::string> texts;
  for (const dom::element element : as<dom::array>(*field, name, "an array of strings")) {
    texts.emplace_back(as<std::string_view>(element, name, "an array of strings"));
  }
  return texts;
}

std::map<std::string, std::string> JsonBody::texts_by_key(std::string_view name) const {
  std::map<std::string, std::string> texts;
  const auto field = workspace_.find(name);
  if (!field) return texts;
  for (const auto [key, value] : as<dom::object>(*field, name, "an object of strings")) {
    texts.emplace(key, as<std::string_view>(value, name, "an object of strings"));
  }
  return texts;
}

std::string JsonBody::object(std::string_view name) const {
  require(name);
  return simdjson::minify(as<dom::object>(*workspace_.find(name), name, "an object"));
}

}  // namespace kvatlas::api
