// Decides which server is asked for a prompt's tokens, and keeps track of those that fail. It sends nothing itself.
//
// Each server has a circuit breaker, so that one broken worker is passed over. So has each model, so that a fleet that
// cannot tokenize at all does not cost every request a timeout. Every method is thread-safe.
#pragma once

#include <map>
#include <mutex>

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
};

struct TokenizerStats {
  std::uint64_t calls = 0;
  std::uint64_t failures = 0;
  /// Requests that went without tokens because the calls failed or a breaker was open.
  std::uint64_t fallbacks = 0;
  /// Requests that cannot be tokenized: images, /v1/responses, /v1/messages, a prompt that the tokenizer refuses.
  std::uint64_t untokenizable = 0;
  /// Whether some model's latest request went without tokens because of a failure.
  bool failing = false;
  /// Whether some model's breaker is open, so that its tokenizer is only probed.
  bool breaker_open = false;
  std::string last_error;
};

class Tokenizer {
 public:
  struct Place {
    const Url* url = nullptr;
    std::string_view path;
  };

  /// Throws std::invalid_argument for bad options.
  explicit Tokenizer(TokenizerOptions options);

  const TokenizerOptions& options() const { return options_; }

  /// The server to ask for a request's first call, or else for the one after `failed`. It is one of `workers` unless
  /// the options name one. Nothing means that the request goes without tokens.
  std::optional<Place> pick(const std::string& model, std::span<const FleetSource* const> workers, const Url* failed,
                            Time now);

  void record_success(const std::string& model, const Place& server);
  void record_failure(const Place& server, const std::string& error, Time now);
  /// Every call for one request has failed.
  void record_fallback(const std::string& model, Time now);
  void record_untokenizable();

  TokenizerStats stats(Time now) const;

 private:
  /// Only what has failed since its last success has an entry.
  using Breakers = std::map<std::string, Breaker, std::less<>>;

  const TokenizerOptions options_;
  std::optional<Url> server_;

  mutable std::mutex mutex_;
  std::size_t turn_ = 0;
  Breakers servers_;
  Breakers models_;
  TokenizerStats stats_;
};

}  // namespace kvatlas
