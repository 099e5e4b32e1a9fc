#include "routing/openai/reply_judge.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>

#include "base/text.hpp"

namespace kvatlas {
namespace {

/// `response.created` repeats the request's instructions and tools, so it can be large.
constexpr std::size_t max_held_bytes = std::size_t{1} << 20;
constexpr std::size_t max_error_bytes = 16384;
/// An error ends its stream, so only this much of the end is searched for one.
constexpr std::size_t tail_bytes = 1024;
constexpr std::size_t max_message_bytes = 200;

constexpr std::string_view opening_events[] = {"response.created", "response.queued", "response.in_progress",
                                               "message_start", "ping"};

struct Payload {
  bool opens = false;
  bool is_error = false;
  int code = 0;
  std::string message;
};

/// Reads an event's data or a whole body, in the shapes of OpenAI's, Anthropic's and the engines' own errors.
Payload read_payload(std::string_view json) {
  constexpr std::string_view telling[] = {"error", "response.", "message_start", "ping", "detail"};
  if (std::ranges::none_of(telling, [&](std::string_view word) { return json.find(word) != std::string_view::npos; }))
    return {};
  simdjson::dom::parser parser;
  simdjson::dom::element root;
  if (parser.parse(json.data(), json.size()).get(root) != simdjson::SUCCESS) return {};
  const auto text = [&](std::initializer_list<std::string_view> pointers) {
    std::string_view value;
    return std::ranges::any_of(pointers, [&](std::string_view at) { return !root.at_pointer(at).get(value); }) ? value
                                                                                                               : "";
  };
  const std::string_view type = text({"/type", "/object"});
  Payload payload{.opens = std::ranges::count(opening_events, type) > 0};
  payload.is_error =
      type == "error" || type == "response.failed" || root["error"].is_object() || !text({"/error"}).empty();
  payload.message =
      text({"/error/message", "/response/error/message", "/message", "/error", "/detail"}).substr(0, max_message_bytes);
  for (const std::string_view at : {"/error/code", "/code"}) {
    if (std::int64_t code = 0; !root.at_pointer(at).get(code) && code >= 400 && code < 600)
      payload.code = static_cast<int>(code);
  }
  if (payload.code == 0 && text({"/error/type"}) == "invalid_request_error") payload.code = 400;
  return payload;
}

FailureKind kind_of(int status) {
  if (status == 429 || (status >= 502 && status <= 504)) return FailureKind::unavailable;
  return status >= 500 ? FailureKind::server_error : FailureKind::rejected;
}

/// The message of a rejection is left out, because it often quotes the prompt.
Failure failure_of(FailureKind kind, std::string what, int status, const Payload& payload) {
  if (kind != FailureKind::rejected && !payload.message.empty()) what += ": " + payload.message;
  return {kind, std::move(what), status};
}

Failure failure_inside(const Payload& payload) {
  const bool rejected = payload.code != 0 && kind_of(payload.code) == FailureKind::rejected;
  return failure_of(
      rejected ? FailureKind::rejected : FailureKind::error_in_reply,
      payload.code == 0 ? "an error inside a 200 reply" : fmt::format("error {} inside a 200 reply", payload.code),
      payload.code, payload);
}

/// Whether more bytes could turn this start of a line into a field that matters here.
bool may_become_json(std::string_view line) {
  const auto overlaps = [&](std::string_view field) { return line.starts_with(field) || field.starts_with(line); };
  return overlaps("data: {") || overlaps("data:{") || overlaps("event:") || overlaps("id:") || line == "\r";
}

}  // namespace

void ReplyJudge::feed(std::string_view piece, bool last) {
  bytes_ += piece.size();
  if (failure_) return;
  if (has_output_) {
    if (!is_stream_) return;
    text_.append(piece.substr(piece.size() - std::min(piece.size(), tail_bytes)));
    if (text_.size() > 2 * tail_bytes) text_.erase(0, text_.size() - tail_bytes);
  } else if (is_stream_ && status_ < 400) {
    text_.append(piece);
    read_events(last);
  } else {
    // An error's body is short, and that of a 200 is one only if the word comes first.
    const bool may_be_error = status_ >= 400 || (text_ + std::string(piece.substr(0, 64))).find("\"error\"") < 64;
    if (may_be_error) text_.append(piece.substr(0, max_error_bytes));
    if (may_be_error && !last && bytes_ < max_error_bytes) return;
    const Payload payload = read_payload(text_);
    if (status_ >= 400) {
      failure_ = failure_of(kind_of(status_), fmt::format("status {}", status_), status_, payload);
    } else if (payload.is_error) {
      failure_ = failure_inside(payload);
    }
    has_begun_ = true;
    has_output_ = !failure_;
    return;
  }
  for (std::size_t at = 0; last && has_output_ && !failure_ && (at = text_.find("data:", at)) != std::string::npos;) {
    at += 5;
    const Payload payload = read_payload(std::string_view(text_).substr(at, text_.find('\n', at) - at));
    if (payload.is_error) failure_ = failure_inside(payload);
  }
}

void ReplyJudge::read_events(bool last) {
  std::string_view rest = text_;
  while (!has_output_ && !failure_ && !rest.empty()) {
    const std::size_t end = rest.find('\n');
    if (end == std::string_view::npos && !last && may_become_json(rest) && bytes_ < max_held_bytes) break;
    const std::string_view line = trimmed(rest.substr(0, end));
    rest.remove_prefix(std::min(end, rest.size() - 1) + 1);
    if (line.empty() || line.starts_with("event:") || line.starts_with("id:")) continue;
    // A comment is there to keep the client's connection alive, so it is not held back.
    has_begun_ = has_begun_ || line.starts_with(':');
    if (line.starts_with(':')) continue;
    const Payload payload = line.starts_with("data:") ? read_payload(line.substr(5)) : Payload();
    if (payload.is_error) failure_ = failure_inside(payload);
    has_output_ = !payload.is_error && !payload.opens;
  }
  text_ = std::string(rest.substr(has_output_ ? rest.size() - std::min(rest.size(), tail_bytes) : 0));
  has_begun_ = has_begun_ || has_output_ || failure_ || last || bytes_ >= max_held_bytes;
}

std::optional<Failure> judge_reply(int status, bool is_stream, std::string_view body) {
  ReplyJudge judge(status, is_stream);
  judge.feed(body, true);
  return judge.failure();
}

}  // namespace kvatlas
