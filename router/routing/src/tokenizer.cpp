#include "routing/tokenizer.hpp"

#include "base/log.hpp"

namespace kvatlas {
namespace {

/// A breaker that nothing has tried for this long belongs to a worker or model that has gone.
constexpr Duration breaker_lifetime = std::chrono::minutes(10);

/// Servers behind a gateway may differ only in their paths.
std::string name_of(const Url& url) { return url.origin + url.path; }

bool admit(auto& breakers, std::string_view key, Time now) {
  const auto place = breakers.find(key);
  return place == breakers.end() || place->second.admit(now);
}

void fail(auto& breakers, const std::string& key, Time now) {
  std::erase_if(breakers, [&](const auto& entry) { return entry.second.last_failure() + breaker_lifetime < now; });
  breakers[key].record_failure(now);
}

}  // namespace

Tokenizer::Tokenizer(TokenizerOptions options) : options_(std::move(options)) {
  if (options_.url.empty()) return;
  if (!options_.enabled) throw std::invalid_argument("--tokenizer-url and --no-tokenize exclude each other");
  server_ = Url::parse(options_.url);
  if (server_->path.ends_with("/tokenize")) server_->path.resize(server_->path.rfind('/'));
}

std::optional<Tokenizer::Place> Tokenizer::pick(const std::string& model, std::span<const FleetSource* const> workers,
                                                const Url* failed, Time now) {
  const std::lock_guard lock(mutex_);
  const bool admitted = failed != nullptr || admit(models_, model, now);
  for (std::size_t step = 0; admitted && step < (server_ ? 1 : workers.size()); ++step) {
    const FleetSource& worker = *workers[turn_++ % workers.size()];
    const Place server =
        server_ ? Place{&*server_, "/tokenize"} : Place{&worker.server->address, worker.engine->tokenize_path};
    if ((failed != nullptr && name_of(*server.url) == name_of(*failed)) || !admit(servers_, name_of(*server.url), now))
      continue;
    ++stats_.calls;
    return server;
  }
  if (failed == nullptr) ++stats_.fallbacks;
  return std::nullopt;
}

void Tokenizer::record_success(const std::string& model, const Place& server) {
  const std::lock_guard lock(mutex_);
  servers_.erase(name_of(*server.url));
  if (models_.erase(model) > 0) log::info("tokenizing for model {} works again", model);
}

void Tokenizer::record_failure(const Place& server, const std::string& error, Time now) {
  const std::lock_guard lock(mutex_);
  ++stats_.failures;
  stats_.last_error = fmt::format("POST {}{}{}: {}", server.url->origin, server.url->path, server.path, error);
  fail(servers_, name_of(*server.url), now);
}

void Tokenizer::record_fallback(const std::string& model, Time now) {
  const std::lock_guard lock(mutex_);
  ++stats_.fallbacks;
  if (!models_.contains(model)) log::info("routing model {} on text, without tokens: {}", model, stats_.last_error);
  fail(models_, model, now);
}

void Tokenizer::record_untokenizable() {
  const std::lock_guard lock(mutex_);
  ++stats_.untokenizable;
}

TokenizerStats Tokenizer::stats(Time now) const {
  const std::lock_guard lock(mutex_);
  TokenizerStats stats = stats_;
  for (const auto& [model, breaker] : models_) {
    if (breaker.last_failure() + breaker_lifetime < now) continue;
    stats.failing = true;
    stats.breaker_open = stats.breaker_open || breaker.is_open();
  }
  return stats;
}

}  // namespace kvatlas
