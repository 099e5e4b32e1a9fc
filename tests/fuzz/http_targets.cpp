// What reaches the service from clients, workers and other replicas, and what the other commands get over HTTP.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/address.hpp"
#include "front/tenant_salt.hpp"
#include "indexer/query/json_body.hpp"
#include "indexer/query/query.hpp"
#include "net/src/parser.hpp"
#include "router/routing/src/tokens/short_chat.hpp"
#include "router/service/src/replicas/replica_report.hpp"
#include "routing/openai/inference_request.hpp"
#include "routing/openai/model_cards.hpp"
#include "routing/openai/output_counter.hpp"
#include "routing/openai/prompt_text.hpp"
#include "routing/openai/usage_reader.hpp"
#include "routing/response_homes.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tools/src/mock/request.hpp"
#include "tools/status/status.hpp"

namespace kvatlas::fuzz {
namespace {

using nlohmann::json;

/// The body arrives `step` bytes at a time. Nothing if the message is malformed or incomplete.
std::optional<std::string> read_message(http::Parser::Kind kind, std::string_view input, std::size_t step) {
  const std::size_t head_bytes = http::head_size(input);
  if (head_bytes == 0) return std::nullopt;
  http::Parser parser(kind);
  std::string body;
  const bool accepted = accepts<http::ParseError>([&] {
    http::percent_decode(parser.parse_head(input.substr(0, head_bytes)).target);
    std::vector<char> waiting;
    for (std::size_t next = head_bytes; next < input.size() && !parser.done(); next += step) {
      const std::string_view piece = input.substr(next, step);
      waiting.insert(waiting.end(), piece.begin(), piece.end());
      const auto progress = parser.parse_body(waiting);
      body += progress.payload;
      waiting.erase(waiting.begin(), waiting.begin() + static_cast<std::ptrdiff_t>(progress.consumed));
    }
  });
  return accepted && parser.done() ? std::optional(body) : std::nullopt;
}

const Registration messages(
    "http-messages",
    [](std::string_view input) {
      const auto kind = input.starts_with("HTTP") ? http::Parser::Kind::reply : http::Parser::Kind::request;
      const auto whole = read_message(kind, input, input.size());
      const auto in_pieces = read_message(kind, input, 7);
      require(!whole || !in_pieces || whole == in_pieces, "a body does not depend on how it arrives");
      return accepts<std::invalid_argument>([&] { Url::parse(input); }) || whole.has_value();
    },
    [] {
      return Seeds{"POST /query?a=%20 HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\nConnection: close\r\n\r\n{}",
                   "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5;x=y\r\ndata:\r\n1\r\n!\r\n0\r\nA: b\r\n\r\n",
                   "https://[::1]:8000/v1"};
    });

/// The fast readers of token arrays must agree with a plain JSON parser.
void check_tokens(std::string_view body, const char* field, std::span<const Token> tokens) {
  // A field that is given twice has no one meaning.
  if (body.find(field) != body.rfind(field) || body.find('\\') != std::string_view::npos) return;
  const json parsed = json::parse(body, nullptr, false);
  if (!parsed.is_object() || tokens.empty()) return;
  const json& array = parsed.at(field);
  const json& first = array.at(0).is_array() ? array[0] : array;
  require(first == json(tokens), "the tokens are those that a plain parser reads");
}

std::string long_array() {
  std::string text = "[0";
  for (std::uint64_t token = 1; token <= UINT32_MAX; token = token * 3 / 2 + 1) text += "," + std::to_string(token);
  return text + ", 4294967295]";
}

const Registration api_bodies(
    "api-bodies",
    [](std::string_view input) {
      static Catalog catalog;
      if (catalog.sources().empty())
        catalog.open({.model = "m", .worker = "w"}, FeedKind::log)->set_info({.block_size = 4});
      const Padded text(input);
      bool accepted = false;
      for (const auto answer : {api::answer_query, api::answer_query_by_hash}) {
        std::string reply;
        accepted |= answer(catalog, text, reply, {}) == 200;
        require(json::accept(reply), "a reply is JSON");
      }
      const bool is_read = accepts<RequestError>([&] {
        const api::JsonBody body(text);
        accepts<RequestError>([&] { check_tokens(input, "token_ids", body.tokens()); });
        accepts<RequestError>([&] { body.worker_id("instance_id"), body.number("dp_rank"), body.truth("bind"); });
        accepts<RequestError>([&] { body.texts("adapters"), body.texts_by_key("ranks"), body.object("request"); });
      });
      // The plain parser also refuses huge exponents and half of a surrogate pair, and stops at a zero byte.
      if (input.find_first_of(std::string_view("eE\\\0", 4)) == std::string_view::npos &&
          input.size() < max_body_depth) {
        require(is_read == json::parse(input, nullptr, false).is_object(), "a body is read if it is a JSON object");
      }
      return accepted;
    },
    [] {
      return Seeds{R"({"model_name":"m","lora_name":"a","cache_salt":null,"token_ids":)" + long_array() + "}",
                   R"({"model_name": "m", "block_hashes": [-1, 18446744073709551615], "instance_id": 7, "dp_rank": 1,
                       "bind": true, "adapters": ["\u00e9"], "ranks": {"0": "tcp://h:1"}, "request": {"a": [1.5]}})"};
    });

void check_tokenize_bodies(const InferenceRequest& request) {
  if (!request.has_conversation() && request.text_prompt.empty()) return;
  for (const BodyForm form :
       {BodyForm{.is_for_render = true, .declines_tensors = true}, BodyForm{.repeats_reasoning = true}}) {
    require(json::accept(tokenize_body(request, form)), "the body that asks for tokens is JSON");
    if (request.conversation.messages.empty()) continue;
    const ShortChat chat(request, form, request.conversation.messages.size() - 1);
    for (const std::string& body :
         {opening_body(request, form), chat.alone(), chat.reworded(), chat.with_new_messages()}) {
      require(json::accept(body), "a short chat is JSON");
    }
  }
}

const Registration inference_requests(
    "inference-requests",
    [](std::string_view input) {
      const Padded body(input);
      bool is_form = false;
      for (const char* type : {"multipart/form-data; boundary=b", "application/x-www-form-urlencoded"}) {
        accepts<RequestError>([&] { is_form |= !read_inference_form(type, input).model.empty(); });
      }
      const std::string salt = tenant_salt(input);
      require(is_utf8(salt) && salt.find_first_of("@/\\") == std::string::npos, "the engines take a tenant's salt");
      require(salt == input || tenant_salt(salt) != salt, "a digest is no other tenant's salt");
      InferenceRequest request;
      if (!accepts<RequestError>([&] { request = read_inference_request(body); })) return is_form;
      check_tokens(input, "prompt", request.given.tokens);
      require(accepts<RequestError>([&] { read_prompt_text(body); }), "a body that is taken has a text");
      if (!json::accept(input) || input.find('\0') != std::string_view::npos) return true;
      for (const Route route : {Route::chat, Route::messages, Route::responses, Route::generate}) {
        accepts<RequestError>([&] { check_tokenize_bodies(read_inference_request(body, route)); });
      }
      json salted = json::parse(input);
      const json model = salted.value("model", json());
      require(starts_like_json(input) && json(request.model) == (model.is_null() ? json("") : model),
              "the last model counts");
      salted["cache_salt"] = "\"";
      require(json::parse(with_cache_salt(body, request, "\"")) == salted, "only the salt changes");
      return true;
    },
    [] {
      return Seeds{R"({"model":"m","stream":true,"prompt":)" + long_array() + "}",
                   R"({"model": "m", "prompt": [[1, 2], [3]], "cache_salt": "s"})",
                   R"({"model": "m", "prompt": "h\u00e9llo", "add_special_tokens": false, "temperature": NaN})",
                   R"({"model": "m", "tools": [{"z": 1, "a": 2}], "messages": [{"role": "user", "content":
                       [{"type": "text", "text": "hi"}, {"type": "image_url", "image_url": {"url": "data:"}}]}]})",
                   R"({"model": "m", "input": "hi", "instructions": "be brief", "previous_response_id": "resp_1"})",
                   R"({"cache_salt": ["a"], "lora_path": [null], "c\u0061che_salt": "b", "model": "\ud83d\ude00",
                       "vllm_xargs": {"kv_transfer_params": {}}})",
                   "a=b+c&mod%65l=m&vllm_xargs=%7B%7D",
                   "--b\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nm\r\n--b--\r\n"};
    });

const Registration engine_replies(
    "engine-replies",
    [](std::string_view input) {
      const TokenList tokens = read_engine_tokens(Padded(input)).value_or(EngineTokens()).tokens;
      if (input.find("_ids") == std::string_view::npos) check_tokens(input, "tokens", tokens);
      ResponseHomes().remember(input, {});
      UsageReader reader;
      OutputCounter counter;
      for (const std::string& piece : split(input)) {
        reader.feed(piece);
        counter.feed(piece);
      }
      require(counter.tokens() <= input.size(), "each counted token takes a byte");
      const auto cards = read_model_cards(std::string(input));
      const bool has_adapters = !cards.empty() && !served_models(cards, "m").adapters.empty();
      return reader.usage().prompt_tokens.has_value() || !tokens.empty() || has_adapters;
    },
    [] {
      return Seeds{R"({"count":3,"max_model_len":9,"tokens":)" + long_array() + "}",
                   join({R"(data: {"id":"resp_1","choices":[],"us)",
                         R"(age":{"prompt_tokens":9,"prompt_tokens_details":{"cached_tokens":4}}})"}),
                   R"({"token_ids":[1,2,3],"features":{"mm_hashes":{"image":["content:0123456789abcdef"]},
                       "mm_placeholders":{"image":[{"offset":1,"length":2,"is_embed":null}]}}})",
                   R"({"data":[{"id":"m","root":"/w"},{"id":"a","root":"/a","parent":"m"}]})"};
    });

const Registration replica_reports(
    "replica-reports",
    [](std::string_view input) {
      ReplicaReport report;
      if (!accepts([&] { report = decode_replica_report(input); })) return false;
      require(decode_replica_report(encode(report)).entries == report.entries, "a report survives another encoding");
      return true;
    },
    [] {
      return Seeds{encode(ReplicaReport{"r", 0, {{{.model = "m", .worker = "w"}, {1, 2, 3}, {.drained = true}}}})};
    });

const Registration mock_requests(
    "mock-requests",
    [](std::string_view input) {
      const Padded body(input);
      bool accepted = false;
      for (const auto kind : {mock::Api::completion, mock::Api::chat, mock::Api::messages, mock::Api::responses,
                              mock::Api::generate, mock::Api::tokenize}) {
        accepted |= accepts<RequestError>([&] {
          const mock::Request request = mock::read_request(body, kind);
          require(kind == mock::Api::tokenize || (!request.prompt.empty() && request.max_tokens > 0),
                  "a request has work to do");
        });
      }
      return accepted;
    },
    [] {
      return Seeds{R"({"model": "m", "prompt": [[1, 4294967295]], "cache_salt": "s", "max_tokens": 2, "stream": true,
                       "stream_options": {"include_usage": true}, "return_token_ids": false})",
                   R"({"prompt": "h\u00e9llo there", "max_completion_tokens": null})",
                   R"({"tools": [{"z": 1}], "continue_final_message": false, "add_generation_prompt": true, "messages":
                       [{"role": "user", "content": [{"text": "hi"}, {"image_url": {}}], "tool_calls": [1.5]}]})"};
    });

const Registration status_replies(
    "status-replies",
    [](std::string_view input) {
      return accepts<std::runtime_error>([&] {
        const auto is_control = [](unsigned char letter) { return letter < ' ' && letter != '\n'; };
        require(std::ranges::none_of(format_status(std::string(input)), is_control), "no text steers the terminal");
      });
    },
    [] {
      const json traffic = json::parse(R"({"requests": 2, "text_requests": 1, "prompt_tokens": 9, "cached_tokens": 4,
        "compared_requests": 1, "exact_predictions": 1, "missed_tokens":
        {"never_seen": 5, "evicted": 0, "passed_over": 0, "tokens_unavailable": 0, "out_of_sync": 0}})");
      json status = json::parse(R"({"ready": true, "uptime_s": 1.5, "policy": "\u001b", "index_bytes": 9,
        "brokers": [{"connected": true}], "other_replicas": 0,
        "workers": [{"model_name": "m", "routing_group": "g", "worker_id": 7, "source": "nats", "ranks": [
          {"dp_rank": 0, "state": "exact", "drained": false, "health": "ok", "silent": false, "in_service": true,
           "active_requests": 0, "blocks": {"gpu": 1, "cpu": 0, "disk": 0}}]}],
        "problems": [{"severity": "error", "code": "c", "cause": "\t", "remedy": "r", "worker_id": "w", "dp_rank": 0,
                      "model_name": "m", "routing_group": "default"}]})");
      status["traffic"] = status["recent_traffic"] = status["models"]["m"] = traffic;
      status["workers"][0]["ranks"][0]["traffic"] = traffic;
      return Seeds{status.dump()};
    });

}  // namespace
}  // namespace kvatlas::fuzz
