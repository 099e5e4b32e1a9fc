// What the proxy's requests share.
#pragma once

#include <atomic>
#include <unordered_set>

#include "net/server.hpp"
#include "recent_models.hpp"
#include "response_homes.hpp"
#include "tokenizer.hpp"

namespace kvatlas::proxy {

struct Context {
  Context(ProxyOptions proxy_options, Dispatcher& the_dispatcher);

  http::Client& client_for(const http::Exchange& exchange) { return *clients[exchange.loop().index()]; }
  /// The trusted header's value, or else `fallback`.
  std::string_view routing_group(const http::Request& request, std::string_view fallback = "default") const;
  std::string_view trusted_salt(const http::Request& request) const;
  /// The client's own, unless that is meant for the proxy.
  std::string_view client_authorization(const http::Request& request) const;
  /// What goes to the engine with a client's request.
  std::string_view engine_authorization(const http::Request& request) const;

  std::string new_request_id();
  void count_reply(int status);
  /// vLLM leaves out cached_tokens when it is 0, and always unless it is told to report it. This fills in the 0 for an
  /// engine that has reported it before.
  void complete(Usage& usage, const std::string& url);

  const ProxyOptions options;
  Dispatcher& dispatcher;
  Tokenizer tokenizer;
  ResponseHomes homes;
  RecentModels recent_models;
  /// One for each loop.
  std::vector<std::unique_ptr<http::Client>> clients;

  std::atomic<std::uint64_t> active_requests = 0;
  std::atomic<std::uint64_t> retries = 0;
  std::atomic<std::uint64_t> unserved = 0;
  std::atomic<std::uint64_t> hang_ups = 0;
  std::atomic<std::uint64_t> broken_replies = 0;
  /// By status.
  std::array<std::atomic<std::uint64_t>, 1000> replies{};

 private:
  std::string bearer_key_;
  std::atomic<std::uint64_t> next_request_id_;
  std::mutex mutex_;
  std::unordered_set<std::string> reporting_urls_;
};

}  // namespace kvatlas::proxy
