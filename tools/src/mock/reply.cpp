#include "reply.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ctime>
#include <utility>

namespace kvatlas::mock {

Reply::Reply(http::Exchange& exchange, const Request& request, Api kind, std::uint64_t serial)
    : exchange_(exchange), request_(request), kind_(kind) {
  const std::string model = json_string(request.model);
  if (kind == Api::messages) {
    opening_ = fmt::format(R"("id":"msg_{:032x}","type":"message","role":"assistant","model":{})", serial, model);
  } else if (kind == Api::responses) {
    opening_ = fmt::format(R"("id":"resp_{:032x}","object":"response","created_at":{},"model":{})", serial,
                           std::time(nullptr), model);
  } else {
    const bool is_chat = kind == Api::chat;
    const char* object = !is_chat ? "text_completion" : request.stream ? "chat.completion.chunk" : "chat.completion";
    opening_ = fmt::format(R"("id":"{}-{:032x}","object":"{}","created":{},"model":{})", is_chat ? "chatcmpl" : "cmpl",
                           serial, object, std::time(nullptr), model);
  }
  if (!request.stream) return;
  exchange_.begin(200, "text/event-stream; charset=utf-8");
  if (kind == Api::responses) {
    add_named_event("response.created", fmt::format(R"("response":{{{},"status":"in_progress"}})", opening_));
  }
  exchange_.write(std::exchange(pending_, {}));
}

void Reply::add_event(std::string_view choice) {
  pending_.append("data: {").append(opening_).append(R"(,"choices":[{"index":0,)").append(choice).append("}]}\n\n");
}

void Reply::add_named_event(std::string_view type, std::string_view members) {
  pending_ +=
      fmt::format("event: {0}\ndata: {{\"type\":\"{0}\"{1}{2}}}\n\n", type, members.empty() ? "" : ",", members);
}

void Reply::add(const Word& word) {
  ++words_;
  if (!request_.stream || kind_ == Api::responses) text_ += word.text;
  if (!request_.stream) {
    if (request_.return_token_ids || kind_ == Api::generate) token_ids_.push_back(word.token);
  } else if (kind_ == Api::messages) {
    add_message_delta(word);
  } else if (kind_ == Api::responses) {
    add_named_event("response.output_text.delta", fmt::format(R"("output_index":0,"delta":"{}")", word.text));
  } else {
    add_choice(word);
  }
}

void Reply::add_choice(const Word& word) {
  const bool is_chat = kind_ == Api::chat;
  if (is_chat && words_ == 1) {
    add_event(R"("delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null)");
  }
  std::string choice = is_chat ? R"("delta":{"content":")" : R"("text":")";
  choice.append(word.text).append(is_chat ? "\"}" : "\"").append(R"(,"logprobs":null,"finish_reason":)");
  choice += words_ == request_.max_tokens ? "\"length\"" : "null";
  if (request_.return_token_ids || kind_ == Api::generate) choice += fmt::format(R"(,"token_ids":[{}])", word.token);
  add_event(choice);
}

void Reply::add_message_delta(const Word& word) {
  if (words_ == 1) {
    add_named_event("message_start",
                    fmt::format(R"("message":{{{},"content":[],"usage":{{"input_tokens":{},"output_tokens":0}}}})",
                                opening_, request_.prompt.size()));
    add_named_event("content_block_start", R"("index":0,"content_block":{"type":"text","text":""})");
  }
  add_named_event("content_block_delta",
                  fmt::format(R"("index":0,"delta":{{"type":"text_delta","text":"{}"}})", word.text));
}

bool Reply::flush() {
  if (!request_.stream) return true;
  const bool taken = exchange_.write(pending_);
  pending_.clear();
  return taken;
}

void Reply::finish(std::size_t cached_tokens) {
  if (kind_ == Api::messages) return finish_message(cached_tokens);
  if (kind_ == Api::responses) return finish_response(cached_tokens);
  finish_completion(cached_tokens);
}

void Reply::finish_message(std::size_t cached_tokens) {
  const std::string usage =
      fmt::format(R"("usage":{{"input_tokens":{},"output_tokens":{},"cache_read_input_tokens":{}}})",
                  request_.prompt.size() - cached_tokens, words_, cached_tokens);
  if (!request_.stream) {
    return exchange_.reply(
        200, http::json_type,
        fmt::format(R"({{{},"content":[{{"type":"text","text":"{}"}}],"stop_reason":"max_tokens",{}}})", opening_,
                    text_, usage));
  }
  add_named_event("content_block_stop", R"("index":0)");
  add_named_event("message_delta", R"("delta":{"stop_reason":"max_tokens"},)" + usage);
  add_named_event("message_stop", {});
  exchange_.end(pending_);
}

void Reply::finish_response(std::size_t cached_tokens) {
  const std::size_t prompt_tokens = request_.prompt.size();
  const std::string response = fmt::format(
      R"({{{},"status":"completed","output":[{{"type":"message","role":"assistant","content":[{{"type":"output_text",)"
      R"("text":"{}","annotations":[]}}]}}],"usage":{{"input_tokens":{},"input_tokens_details":{{"cached_tokens":{}}},)"
      R"("output_tokens":{},"total_tokens":{}}}}})",
      opening_, text_, prompt_tokens, cached_tokens, words_, prompt_tokens + words_);
  if (!request_.stream) return exchange_.reply(200, http::json_type, response);
  add_named_event("response.completed", R"("response":)" + response);
  exchange_.end(pending_);
}

void Reply::finish_completion(std::size_t cached_tokens) {
  const std::size_t prompt_tokens = request_.prompt.size();
  const std::string usage = fmt::format(R"("usage":{{"prompt_tokens":{},"total_tokens":{},"completion_tokens":{},)"
                                        R"("prompt_tokens_details":{{"cached_tokens":{}}}}})",
                                        prompt_tokens, prompt_tokens + words_, words_, cached_tokens);
  if (request_.stream) {
    if (request_.include_usage) pending_ += fmt::format("data: {{{},\"choices\":[],{}}}\n\n", opening_, usage);
    return exchange_.end(pending_ + "data: [DONE]\n\n");
  }
  const bool is_chat = kind_ == Api::chat;
  std::string choice = is_chat ? fmt::format(R"("message":{{"role":"assistant","content":"{}"}})", text_)
                               : fmt::format(R"("text":"{}")", text_);
  std::string after_usage;
  if (!token_ids_.empty()) choice += fmt::format(R"(,"token_ids":[{}])", fmt::join(token_ids_, ","));
  if (request_.return_token_ids) {
    (is_chat ? after_usage : choice) += fmt::format(R"(,"prompt_token_ids":[{}])", fmt::join(request_.prompt, ","));
  }
  exchange_.reply(200, http::json_type,
                  fmt::format(R"({{{},"choices":[{{"index":0,{},"logprobs":null,"finish_reason":"length"}}],{}{}}})",
                              opening_, choice, usage, after_usage));
}

}  // namespace kvatlas::mock
