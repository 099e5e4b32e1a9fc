#include "routing/openai/pair_bodies.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/json_text.hpp"
#include "base/request_error.hpp"
#include "indexer/query/json_reader.hpp"

namespace kvatlas {
namespace {

constexpr std::string_view handoff_key = "kv_transfer_params";

/// `added` is one member or more, as JSON.
std::string with_members(std::string_view body, std::initializer_list<std::string_view> dropped,
                         std::string_view added) {
  std::string changed;
  changed.reserve(body.size() + added.size() + 2);
  changed += '{';
  JsonReader json = JsonReader::of_body(body, JsonReader::Dialect::python);
  json.each_member([&](std::string_view key, const char* start) {
    const bool stays = std::ranges::count(dropped, key) == 0;
    json.skip();
    if (stays) changed.append(start, json.position()) += ',';
  });
  changed.append(added) += '}';
  return changed;
}

}  // namespace

std::string body_for_prefill(std::string_view body, Route route) {
  // Anthropic's thinking budget must lie below max_tokens, and vLLM waives that for this request.
  return with_members(body,
                      {"max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "stream",
                       "stream_options", handoff_key},
                      fmt::format(R"("{}":1,"stream":false,"{}":{{"do_remote_decode":true}})",
                                  route == Route::responses ? "max_output_tokens" : "max_tokens", handoff_key));
}

std::string_view read_handoff(std::string_view reply) try {
  std::string_view handoff;
  JsonReader json = JsonReader::of_body(reply, JsonReader::Dialect::python);
  json.each_member([&](std::string_view key, const char*) {
    const bool is_wanted = key == handoff_key;
    const std::string_view value = json.skip();
    if (is_wanted && value.starts_with('{')) handoff = value;
  });
  return handoff;
} catch (const RequestError&) {
  return {};
}

std::string with_handoff(std::string_view body, std::string_view handoff) {
  return with_members(body, {handoff_key}, fmt::format(R"("{}":{})", handoff_key, handoff));
}

std::string with_meeting(std::string_view body, const Meeting& meeting) {
  std::string added = fmt::format(R"("bootstrap_host":{},"bootstrap_port":{},"bootstrap_room":{})",
                                  json_string(meeting.host), meeting.port, meeting.room);
  if (meeting.prefill_rank) added += fmt::format(R"(,"disagg_prefill_dp_rank":{})", *meeting.prefill_rank);
  return with_members(body, {"bootstrap_host", "bootstrap_port", "bootstrap_room", "disagg_prefill_dp_rank"}, added);
}

}  // namespace kvatlas
