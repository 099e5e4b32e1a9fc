#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <ctime>
#include <future>

#include "base/log.hpp"
#include "base/request_error.hpp"
#include "base/stop_signal.hpp"
#include "metrics.hpp"

namespace kvatlas::mock {
namespace {

using namespace std::chrono_literals;

constexpr Duration drain_timeout = 5s;
constexpr std::uint64_t max_tier_blocks = std::uint64_t{1} << 28;

/// The APIs that take a chat. Each also has a route that only renders it.
constexpr std::pair<std::string_view, Api> chat_apis[] = {
    {"/v1/chat/completions", Api::chat}, {"/v1/messages", Api::messages}, {"/v1/responses", Api::responses}};

std::string json_array(std::span<const Token> tokens) {
  std::string json = "[";
  for (const Token& token : tokens) {
    const fmt::format_int digits(token);
    if (&token != tokens.data()) json += ',';
    json.append(digits.data(), digits.size());
  }
  return json + "]";
}

void check_sizes(const Options& options) {
  const auto check = [&](const char* flag, std::uint64_t tokens, bool optional) {
    const std::uint64_t blocks = tokens / options.block_size;
    if ((blocks >= 1 && blocks <= max_tier_blocks) || (optional && tokens == 0)) return;
    throw std::invalid_argument(fmt::format("{} must hold from 1 to {} blocks of {} tokens, but is {}", flag,
                                            max_tier_blocks, options.block_size, tokens));
  };
  check("--cache-tokens", options.cache_tokens, false);
  check("--host-cache-tokens", options.host_cache_tokens, true);
  check("--disk-cache-tokens", options.disk_cache_tokens, true);
  if ((options.disk_cache_tokens == 0) != options.disk_dir.empty()) {
    throw std::invalid_argument("--disk-cache-tokens and --disk-dir go together");
  }
  if (!options.peer_listen.empty() && options.host_cache_tokens + options.disk_cache_tokens == 0) {
    throw std::invalid_argument("--peer-listen needs --host-cache-tokens, where fetched blocks land");
  }
}

/// The HTTP routes. It lives on one event loop.
class Engine {
 public:
  Engine(http::EventLoop& loop, Options options) : options_(std::move(options)) {
    for (std::uint32_t rank = 0; rank < options_.dp_ranks; ++rank) ranks_.emplace_back(loop, options_, rank);
  }

  http::Task<> handle(http::Exchange& exchange) {
    try {
      if (const std::optional<Api> kind = route(exchange)) co_await complete(exchange, *kind);
    } catch (const RequestError& error) {
      exchange.reply(error.status(), http::json_type, http::error_body("/v1/", error.status(), error.what()));
    }
  }

 private:
  /// Answers the request, unless it asks for a completion of some kind.
  std::optional<Api> route(http::Exchange& exchange) {
    const http::Request& request = exchange.request();
    if (!options_.api_key.empty() && !http::bearer_matches(request.header("authorization"), options_.api_key)) {
      throw RequestError(401, "the API key is missing or wrong");
    }
    const auto is = [&](std::string_view method, std::string_view path) {
      if (request.path == path && request.method != method)
        throw RequestError(405, fmt::format("{} takes {}", path, method));
      return request.path == path;
    };
    if (is("POST", "/v1/completions")) return Api::completion;
    if (is("POST", "/inference/v1/generate")) return Api::generate;
    for (const auto& [path, kind] : chat_apis) {
      if (is("POST", path)) return kind;
      if (!is("POST", std::string(path) + "/render")) continue;
      exchange.reply(200, http::json_type, render(request.body, kind));
      return std::nullopt;
    }
    if (is("POST", "/tokenize")) {
      exchange.reply(200, http::json_type, tokenize(request.body));
    } else if (is("GET", "/health")) {
      exchange.reply(200, {}, {});
    } else if (is("GET", "/v1/models")) {
      exchange.reply(200, http::json_type, models());
    } else if (is("GET", "/metrics")) {
      exchange.reply(200, "text/plain; version=0.0.4", format_metrics(ranks_, options_.model));
    } else if (is("POST", "/flush")) {
      exchange.reply(200, http::json_type, flush());
    } else if (is("POST", "/reset_prefix_cache")) {
      for (Rank& rank : ranks_) rank.blocks().reset();
      exchange.reply(200, {}, {});
    } else {
      throw RequestError(404, fmt::format("there is no route {}", request.path));
    }
    return std::nullopt;
  }

  std::uint64_t max_model_len() const { return options_.cache_tokens / options_.block_size * options_.block_size; }

  Request read(std::string_view body, Api kind) const {
    Request request = read_request(body, kind);
    if (request.model.empty()) request.model = options_.model;
    if (request.model != options_.model && std::ranges::count(options_.adapters, request.model) == 0) {
      throw RequestError(404, fmt::format("The model `{}` does not exist.", request.model));
    }
    return request;
  }

  Rank& rank_for(const http::Request& request) {
    const std::string_view header = request.header("x-data-parallel-rank");
    if (header.empty()) return ranks_[next_rank_++ % ranks_.size()];
    std::size_t rank = ranks_.size();
    if (std::from_chars(header.begin(), header.end(), rank).ptr != header.end() || rank >= ranks_.size()) {
      throw RequestError(400, fmt::format("X-data-parallel-rank must be from 0 to {}", ranks_.size() - 1));
    }
    return ranks_[rank];
  }

  http::Task<> complete(http::Exchange& exchange, Api kind) {
    Request request = read(exchange.request().body, kind);
    if (request.prompt.size() > max_model_len()) {
      throw RequestError(400, fmt::format("This model's maximum context length is {} tokens (--cache-tokens), but the "
                                          "prompt has {}.",
                                          max_model_len(), request.prompt.size()));
    }
    const std::string adapter = request.model == options_.model ? "" : request.model;
    const SlotOptions hashing{.seed = hash_seed(adapter, request.cache_salt),
                              .scope = seal_scope(adapter, request.cache_salt)};
    const bool flush_events = exchange.request().header("x-kvatlas-flush") == "1";
    return rank_for(exchange.request()).serve(exchange, std::move(request), kind, hashing, flush_events);
  }

  std::string tokenize(std::string_view body) const {
    const std::vector<Token> tokens = read(body, Api::tokenize).prompt;
    return fmt::format(R"({{"count":{},"max_model_len":{},"tokens":{},"token_strs":null}})", tokens.size(),
                       max_model_len(), json_array(tokens));
  }

  std::string render(std::string_view body, Api kind) const {
    const Request request = read(body, kind);
    return fmt::format(R"({{"token_ids":{},"features":null,"sampling_params":{{"max_tokens":{}}},"model":{}}})",
                       json_array(request.prompt), request.max_tokens, json_string(request.model));
  }

  std::string models() const {
    const auto card = [&](const std::string& id, std::string_view parent) {
      return fmt::format(R"({{"id":{0},"object":"model","created":{1},"owned_by":"kvatlas","root":{0},"parent":{2},)"
                         R"("max_model_len":{3}}})",
                         json_string(id), started_, parent, max_model_len());
    };
    std::string cards = card(options_.model, "null");
    for (const std::string& adapter : options_.adapters) cards += "," + card(adapter, json_string(options_.model));
    return fmt::format(R"({{"object":"list","data":[{}]}})", cards);
  }

  std::string flush() {
    std::uint64_t blocks = 0;
    std::uint64_t stored = 0;
    for (Rank& rank : ranks_) {
      if (!rank.flush()) throw RequestError(503, "the broker did not take the events in time");
      for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
        const TierStats stats = rank.blocks().stats(tier);
        blocks += stats.cached;
        stored += stats.stored;
      }
    }
    return fmt::format(R"({{"blocks":{},"stored_blocks":{}}})", blocks, stored);
  }

  const Options options_;
  std::deque<Rank> ranks_;
  std::size_t next_rank_ = 0;
  std::time_t started_ = std::time(nullptr);
};

}  // namespace

int run(const Options& options) {
  check_sizes(options);
  HostPort address = HostPort::parse(options.listen);
  if (!options.url.empty()) Url::parse(options.url);
  catch_stop_signals();

  // The port is bound before the worker announces itself. A request that comes in between starts the engine itself.
  http::LoopGroup loops(1);
  std::promise<std::uint16_t> port;
  std::optional<Engine> engine;
  const auto started = [&, bound = port.get_future().share()]() -> Engine& {
    if (engine) return *engine;
    Options announced = options;
    if (announced.url.empty()) announced.url = "http://" + HostPort{address.host, bound.get()}.text();
    return engine.emplace(loops[0], std::move(announced));
  };
  std::optional<http::Server> server;
  server.emplace(loops, http::ServerOptions{address},
                 [&](http::Exchange& exchange) { return started().handle(exchange); });
  port.set_value(address.port = server->port());
  loops[0].call([&] { started(); });
  log::info("mock engine {} serves model {} on http://{}", options.worker, options.model, address.text());

  wait_for_stop();
  server->drain(drain_timeout);
  server.reset();
  loops[0].call([&] { engine.reset(); });
  return 0;
}

}  // namespace kvatlas::mock
