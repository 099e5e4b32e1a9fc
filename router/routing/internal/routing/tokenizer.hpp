// Decides which server is asked for a prompt's tokens, and keeps track of those that fail. It sends nothing itself.
//
// Each server has a circuit breaker, so that one broken worker is passed over. So has each model, so that a fleet that
// cannot tokenize at all does not cost every request a timeout. A server is taken to have a render route until it
// answers otherwise, and is asked again a minute later. Every method is thread-safe.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "routing/breaker.hpp"
#include "routing/fleet.hpp"

namespace kvatlas {

struct TokenizerOptions {
  /// If false, text and chat are routed on the history of text prefixes alone.
  bool enabled = true;
  /// A server with /tokenize. If it is empty, the workers take turns.
  std::string url;
  /// For each started MiB of the prompt.
  Duration timeout = std::chrono::seconds(2);
  /// The calls carry the client's credential, so a 401 is the client's fault and not the server's.
  bool uses_client_key = true;

  std::size_t max_memo_bytes = std::size_t{64} << 20;
  /// Whether the selector writes a trace, for which more has to be remembered of each prompt.
  bool is_traced = false;
};

struct TokenizerStats {
  std::uint64_t calls = 0;
  std::uint64_t failures = 0;
  /// Requests that went without tokens because the calls failed or a breaker was open.
  std::uint64_t fallbacks = 0;
  /// Requests that the tokenizer refuses, or that need a render route which no server has.
  std::uint64_t untokenizable = 0;
  /// Tokens in the servers' replies, those for checks included, and tokens that the memo spared them.
  std::uint64_t engine_tokens = 0;
  std::uint64_t remembered_tokens = 0;
  std::uint64_t checks = 0;
  std::uint64_t failed_checks = 0;
  /// Whether some model's latest request went without tokens because of a failure.
  bool failing = false;
  /// Whether some model's breaker is open, so that its tokenizer is only probed.
  bool breaker_open = false;
  std::string last_error;
  /// Set while some worker has no route at all that gives tokens. It says how to turn one on.
  std::string_view render_remedy;
};

class Tokenizer {
 public:
  struct Place {
    const Url* url = nullptr;
    std::string_view path;
    const EngineDescription* engine = nullptr;
  };
  using Workers = std::span<const FleetSource* const>;

  /// Throws std::invalid_argument for bad options.
  explicit Tokenizer(TokenizerOptions options);

  const TokenizerOptions& options() const { return options_; }

  /// Whether some server that pick() could return may have this render route.
  bool may_render(Workers workers, std::string_view render_path, Time now) const;

  /// The server to ask first for a request's tokens, or else the one after `failed`. It is one of `workers` unless the
  /// options name one. Without a `render_path` it is asked at /tokenize. Nothing means that there are no tokens.
  std::optional<Place> pick(const std::string& model, Workers workers, std::string_view render_path, const Url* failed,
                            Time now);

  void record_call();
  void record_success(const std::string& model, const Place& server, std::size_t tokens);
  void record_failure(const Place& server, const std::string& error, Time now);
  void record_missing_route(const std::string& model, const Place& server, Time now);
  /// Every call for one request has failed.
  void record_fallback(const std::string& model, Time now);
  void record_untokenizable();
  void record_remembered(std::size_t tokens);

  /// Makes room for a check with a body of this size, or returns false. Until end_check(), requests are tokenized by
  /// other servers if there are any, because an engine tokenizes one prompt at a time.
  bool begin_check(const Place& server, std::size_t bytes);
  void end_check(const Place& server, std::size_t bytes);
  void record_check(std::size_t tokens, bool passed);

  TokenizerStats stats(Time now) const;

 private:
  /// Only what has failed since its last success has an entry.
  using Breakers = std::map<std::string, Breaker, std::less<>>;

  const Server& server_for(const FleetSource& worker) const { return server_ ? *server_ : *worker.server; }
  bool lacks(const Server& server, std::string_view render_path, Time now) const;

  const TokenizerOptions options_;
  std::optional<Server> server_;

  mutable std::mutex mutex_;
  std::size_t turn_ = 0;
  Breakers servers_;
  Breakers models_;
  std::string_view render_remedy_;
  /// For each route, the servers that have lacked it, and when.
  std::map<std::string, std::map<std::string, Time>, std::less<>> missing_routes_;
  /// The server of each check under way.
  std::multiset<std::string> checking_;
  std::size_t check_bytes_ = 0;
  TokenizerStats stats_;
};

}  // namespace kvatlas
