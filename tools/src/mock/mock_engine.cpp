#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <ctime>

#include "base/log.hpp"
#include "base/request_error.hpp"
#include "base/stop_signal.hpp"
#include "metrics.hpp"

namespace kvatlas::mock {
namespace {

using namespace std::chrono_literals;
using ExchangePtr = std::shared_ptr<http::Exchange>;

constexpr Duration drain_timeout = 5s;
constexpr std::uint64_t max_tier_blocks = std::uint64_t{1} << 28;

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
}

/// The HTTP routes. It lives on one event loop.
class Engine {
 public:
  Engine(http::EventLoop& loop, Options options) : options_(std::move(options)) {
    for (std::uint32_t rank = 0; rank < options_.dp_ranks; ++rank) ranks_.emplace_back(loop, options_, rank);
  }

  void handle(const ExchangePtr& exchange) {
    try {
      route(exchange);
    } catch (const RequestError& error) {
      exchange->reply(error.status(), http::json_type, http::error_body("/v1/", error.status(), error.what()));
    }
  }

 private:
  void route(const ExchangePtr& exchange) {
    const http::Request& request = exchange->request();
    if (!options_.api_key.empty() && !http::bearer_matches(request.header("authorization"), options_.api_key)) {
      throw RequestError(401, "the API key is missing or wrong");
    }
    const auto is = [&](std::string_view method, std::string_view path) {
      if (request.path == path && request.method != method)
        throw RequestError(405, fmt::format("{} takes {}", path, method));
      return request.path == path;
    };
    if (is("POST", "/v1/completions")) return complete(exchange, Api::completion);
    if (is("POST", "/v1/chat/completions")) return complete(exchange, Api::chat);
    if (is("POST", "/tokenize")) return exchange->reply(200, http::json_type, tokenize(request.body));
    if (is("GET", "/health")) return exchange->reply(200, {}, {});
    if (is("GET", "/v1/models")) return exchange->reply(200, http::json_type, models());
    if (is("GET", "/metrics")) {
      return exchange->reply(200, "text/plain; version=0.0.4", format_metrics(ranks_, options_.model));
    }
    if (is("POST", "/flush")) return exchange->reply(200, http::json_type, flush());
    if (!is("POST", "/reset_prefix_cache")) throw RequestError(404, fmt::format("there is no route {}", request.path));
    for (Rank& rank : ranks_) rank.blocks().reset();
    exchange->reply(200, {}, {});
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

  void complete(const ExchangePtr& exchange, Api kind) {
    Request request = read(exchange->request().body, kind);
    if (request.prompt.size() > max_model_len()) {
      throw RequestError(400, fmt::format("This model's maximum context length is {} tokens (--cache-tokens), but the "
                                          "prompt has {}.",
                                          max_model_len(), request.prompt.size()));
    }
    const HashSeed seed = hash_seed(request.model == options_.model ? "" : request.model, request.cache_salt);
    const bool flush_events = exchange->request().header("x-kvatlas-flush") == "1";
    rank_for(exchange->request()).submit(exchange, std::move(request), kind, seed, flush_events);
  }

  std::string tokenize(std::string_view body) const {
    const std::vector<Token> tokens = read(body, Api::tokenize).prompt;
    std::string reply = fmt::format(R"({{"count":{},"max_model_len":{},"tokens":[)", tokens.size(), max_model_len());
    for (const Token& token : tokens) {
      const fmt::format_int digits(token);
      if (&token != tokens.data()) reply += ',';
      reply.append(digits.data(), digits.size());
    }
    return reply + R"(],"token_strs":null})";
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

  // The port is bound before the worker announces itself, and requests that come in between wait.
  http::LoopPool loops(1);
  std::optional<Engine> engine;
  std::vector<ExchangePtr> early;
  std::optional<http::Server> server;
  server.emplace(loops, http::ServerOptions{address},
                 [&](const ExchangePtr& exchange) { engine ? engine->handle(exchange) : early.push_back(exchange); });
  address.port = server->port();
  loops.run_on(0, [&] {
    Options announced = options;
    if (announced.url.empty()) announced.url = "http://" + address.text();
    engine.emplace(loops[0], std::move(announced));
    for (const ExchangePtr& exchange : early) {
      if (exchange->open()) engine->handle(exchange);
    }
  });
  log::info("mock engine {} serves model {} on http://{}", options.worker, options.model, address.text());

  wait_for_stop();
  server->drain(drain_timeout);
  server.reset();
  loops.run_on(0, [&] { engine.reset(); });
  return 0;
}

}  // namespace kvatlas::mock
