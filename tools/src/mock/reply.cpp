#include "reply.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ctime>

namespace kvatlas::mock {

Reply::Reply(http::Exchange& exchange, const Request& request, Api kind, std::uint64_t serial)
    : exchange_(exchange), request_(request), is_chat_(kind == Api::chat) {
  const char* object = !is_chat_ ? "text_completion" : request.stream ? "chat.completion.chunk" : "chat.completion";
  opening_ = fmt::format(R"("id":"{}-{:032x}","object":"{}","created":{},"model":{})", is_chat_ ? "chatcmpl" : "cmpl",
                         serial, object, std::time(nullptr), json_string(request.model));
  if (!request.stream) return;
  exchange_.begin(200, "text/event-stream; charset=utf-8");
  exchange_.write({});
}

void Reply::add_event(std::string_view choice) {
  pending_.append("data: {").append(opening_).append(R"(,"choices":[{"index":0,)").append(choice).append("}]}\n\n");
}

void Reply::add(const Word& word) {
  ++words_;
  if (!request_.stream) {
    pending_ += word.text;
    if (request_.return_token_ids) token_ids_.push_back(word.token);
    return;
  }
  if (is_chat_ && words_ == 1) {
    add_event(R"("delta":{"role":"assistant","content":""},"logprobs":null,"finish_reason":null)");
  }
  std::string choice = is_chat_ ? R"("delta":{"content":")" : R"("text":")";
  choice.append(word.text).append(is_chat_ ? "\"}" : "\"").append(R"(,"logprobs":null,"finish_reason":)");
  choice += words_ == request_.max_tokens ? "\"length\"" : "null";
  if (request_.return_token_ids) choice += fmt::format(R"(,"token_ids":[{}])", word.token);
  add_event(choice);
}

bool Reply::flush() {
  if (!request_.stream) return true;
  const bool taken = exchange_.write(pending_);
  pending_.clear();
  return taken;
}

void Reply::finish(std::size_t cached_tokens) {
  const std::size_t prompt_tokens = request_.prompt.size();
  const std::string usage = fmt::format(R"("usage":{{"prompt_tokens":{},"total_tokens":{},"completion_tokens":{},)"
                                        R"("prompt_tokens_details":{{"cached_tokens":{}}}}})",
                                        prompt_tokens, prompt_tokens + words_, words_, cached_tokens);
  if (request_.stream) {
    if (request_.include_usage) pending_ += fmt::format("data: {{{},\"choices\":[],{}}}\n\n", opening_, usage);
    return exchange_.end(pending_ + "data: [DONE]\n\n");
  }
  std::string choice = is_chat_ ? fmt::format(R"("message":{{"role":"assistant","content":"{}"}})", pending_)
                                : fmt::format(R"("text":"{}")", pending_);
  std::string after_usage;
  if (request_.return_token_ids) {
    choice += fmt::format(R"(,"token_ids":[{}])", fmt::join(token_ids_, ","));
    (is_chat_ ? after_usage : choice) += fmt::format(R"(,"prompt_token_ids":[{}])", fmt::join(request_.prompt, ","));
  }
  exchange_.reply(200, http::json_type,
                  fmt::format(R"({{{},"choices":[{{"index":0,{},"logprobs":null,"finish_reason":"length"}}],{}{}}})",
                              opening_, choice, usage, after_usage));
}

}  // namespace kvatlas::mock
