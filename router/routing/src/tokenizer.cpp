#include "routing/tokenizer.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace kvatlas {
namespace {

/// A breaker that nothing has tried for this long belongs to a worker or model that has gone.
constexpr Duration breaker_lifetime = std::chrono::minutes(10);

/// The engine may have been restarted with other flags by then.
constexpr Duration missing_route_lifetime = std::chrono::minutes(1);
constexpr std::string_view tokenize_path = "/tokenize";
constexpr std::size_t max_checks = 8;
constexpr std::size_t max_check_bytes = std::size_t{64} << 20;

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
  Url url = Url::parse(options_.url);
  if (url.path.ends_with("/tokenize")) url.path.resize(url.path.rfind('/'));
  server_.emplace(std::move(url));
}

bool Tokenizer::lacks(const Server& server, std::string_view render_path, Time now) const {
  const auto servers = missing_routes_.find(render_path);
  if (servers == missing_routes_.end()) return false;
  const auto missing = servers->second.find(server.name);
  return missing != servers->second.end() && now < missing->second + missing_route_lifetime;
}

bool Tokenizer::may_render(Workers workers, std::string_view render_path, Time now) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(workers,
                             [&](const FleetSource* worker) { return !lacks(server_for(*worker), render_path, now); });
}

std::optional<Tokenizer::Place> Tokenizer::pick(const std::string& model, Workers workers, std::string_view render_path,
                                                const Url* failed, Time now) {
  const std::lock_guard lock(mutex_);
  const bool admitted = failed != nullptr || admit(models_, model, now);
  const std::size_t count = server_ ? 1 : workers.size();
  const std::string_view path = render_path.empty() ? tokenize_path : render_path;
  // The servers that are busy with a check get their turn in a second round.
  for (std::size_t step = 0; admitted && step < 2 * count; ++step) {
    const FleetSource& worker = *workers[turn_++ % workers.size()];
    const Server& server = server_for(worker);
    if (checking_.contains(server.name) != (step >= count) || lacks(server, path, now)) continue;
    if ((failed != nullptr && server.name == name_of(*failed)) || !admit(servers_, server.name, now)) continue;
    return Place{&server.address, path, worker.engine};
  }
  if (failed == nullptr) ++stats_.fallbacks;
  return std::nullopt;
}

void Tokenizer::record_call() {
  const std::lock_guard lock(mutex_);
  ++stats_.calls;
}

void Tokenizer::record_success(const std::string& model, const Place& server, std::size_t tokens) {
  const std::lock_guard lock(mutex_);
  stats_.engine_tokens += tokens;
  servers_.erase(name_of(*server.url));
  if (models_.erase(model) > 0) log::info("tokenizing for model {} works again", model);
}

void Tokenizer::record_failure(const Place& server, const std::string& error, Time now) {
  const std::lock_guard lock(mutex_);
  ++stats_.failures;
  stats_.last_error = fmt::format("POST {}{}{}: {}", server.url->origin, server.url->path, server.path, error);
  fail(servers_, name_of(*server.url), now);
}

void Tokenizer::record_missing_route(const std::string& model, const Place& server, Time now) {
  const std::lock_guard lock(mutex_);
  auto& servers = missing_routes_[std::string(server.path)];
  if (server.path == tokenize_path) {
    // Until the engine was recognised, the same reply counted as a failure.
    models_.erase(model);
    render_remedy_ = server.engine->render_remedy;
  } else if (servers.empty()) {
    log::info("{} does not serve {}, so some prompts lack exact tokens. {}", name_of(*server.url), server.path,
              server.engine->render_remedy);
  }
  std::erase_if(servers, [&](const auto& entry) { return entry.second + missing_route_lifetime < now; });
  servers[name_of(*server.url)] = now;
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

void Tokenizer::record_remembered(std::size_t tokens) {
  const std::lock_guard lock(mutex_);
  stats_.remembered_tokens += tokens;
}

bool Tokenizer::begin_check(const Place& server, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  if (checking_.size() == max_checks || check_bytes_ >= max_check_bytes) return false;
  checking_.insert(name_of(*server.url));
  check_bytes_ += bytes;
  return true;
}

void Tokenizer::end_check(const Place& server, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  checking_.erase(checking_.find(name_of(*server.url)));
  check_bytes_ -= bytes;
}

void Tokenizer::record_check(std::size_t tokens, bool passed) {
  const std::lock_guard lock(mutex_);
  ++stats_.calls;
  ++stats_.checks;
  stats_.failed_checks += !passed;
  stats_.engine_tokens += tokens;
}

TokenizerStats Tokenizer::stats(Time now) const {
  const std::lock_guard lock(mutex_);
  TokenizerStats stats = stats_;
  if (const auto servers = missing_routes_.find(tokenize_path); servers != missing_routes_.end()) {
    for (const auto& [server, since] : servers->second) {
      if (now < since + missing_route_lifetime) stats.render_remedy = render_remedy_;
    }
  }
  for (const auto& [model, breaker] : models_) {
    if (breaker.last_failure() + breaker_lifetime < now) continue;
    stats.failing = true;
    stats.breaker_open = stats.breaker_open || breaker.is_open();
  }
  return stats;
}

}  // namespace kvatlas
