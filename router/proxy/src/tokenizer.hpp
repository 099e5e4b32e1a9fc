// Gets the engine's own tokens for a prompt from /tokenize. It is thread-safe.
//
// Each server has a breaker, so that one broken worker is passed over, and so has each model, so that a whole fleet
// that cannot tokenize does not cost a timeout for each of its workers.
#pragma once

#include <mutex>

#include "breaker.hpp"
#include "inference_request.hpp"
#include "proxy/options.hpp"
#include "proxy/stats.hpp"
#include "routing/dispatcher.hpp"

namespace kvatlas::proxy {

class Tokenizer {
 public:
  /// Gets no tokens if they cannot be had.
  using Done = std::function<void(std::vector<Token>)>;

  /// Both must outlive it. Throws std::invalid_argument for a bad URL.
  Tokenizer(const ProxyOptions& options, Dispatcher& dispatcher);

  /// Returns null if there is nothing to wait for. Otherwise `done` runs later, unless the call is destroyed first.
  /// `query` names the model; `client_authorization` is used if there is no API key. `request` must outlive the call.
  std::unique_ptr<http::Call> tokenize(http::Client& client, const InferenceRequest& request, const Query& query,
                                       std::string_view client_authorization, Done done);

  TokenizerStats stats() const;

 private:
  class Attempts;
  /// Only what has failed since its last success has an entry.
  using Breakers = std::map<std::string, Breaker, std::less<>>;

  /// The next server to ask, other than `tried`.
  const Url* pick(const Choice& survey, const Url* tried);
  void record_success(const std::string& model, const Url& server);
  void record_failure(const Url& server, const std::string& error);
  void record_fallback(const std::string& model);

  const ProxyOptions& options_;
  Dispatcher& dispatcher_;
  std::optional<Url> server_;
  std::string authorization_;

  mutable std::mutex mutex_;
  std::size_t turn_ = 0;
  Breakers servers_;
  Breakers models_;
  TokenizerStats stats_;
};

}  // namespace kvatlas::proxy
