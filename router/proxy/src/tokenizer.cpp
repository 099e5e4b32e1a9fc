#include "tokenizer.hpp"

#include <utility>

#include "base/log.hpp"

namespace kvatlas::proxy {
namespace {

using namespace std::chrono_literals;

/// A breaker that nothing has tried for this long belongs to a worker or model that has gone.
constexpr Duration breaker_lifetime = 10min;

template <typename Breakers>
bool admit(Breakers& breakers, std::string_view key) {
  const auto place = breakers.find(key);
  return place == breakers.end() || place->second.admit(Clock::now());
}

template <typename Breakers>
void fail(Breakers& breakers, const std::string& key) {
  const Time now = Clock::now();
  std::erase_if(breakers, [&](const auto& entry) { return entry.second.last_failure() + breaker_lifetime < now; });
  breakers[key].record_failure(now);
}

}  // namespace

/// Asks one server, and a second if the first fails before the timeout.
class Tokenizer::Attempts final : public http::Call {
 public:
  Attempts(Tokenizer& tokenizer, http::Client& client, const InferenceRequest& request, Choice survey,
           std::string_view authorization, Done done)
      : tokenizer_(tokenizer),
        client_(client),
        request_(request),
        survey_(std::move(survey)),
        authorization_(authorization),
        done_(std::move(done)) {}

  void pause() override {}
  void resume() override {}

  const std::string& model() const { return survey_.team->members.front().key().model; }

  bool ask_next() {
    const Url* server = ++attempts_ > 2 ? nullptr : tokenizer_.pick(survey_, server_);
    if (server == nullptr) return false;
    server_ = server;
    const std::string body = request_.tokenize_body();
    http::ClientRequest request{"POST", "/tokenize", {}, body};
    if (!authorization_.empty()) request.headers.push_back({"authorization", authorization_});
    const Duration timeout = tokenizer_.options_.tokenizer_timeout * static_cast<int>(1 + (body.size() >> 20));
    call_ = client_.fetch(*server, request, timeout, [this](const http::Reply& reply) { on_reply(reply); });
    return true;
  }

 private:
  void on_reply(const http::Reply& reply) {
    if (is_clients_fault(reply.status)) {
      std::unique_lock lock(tokenizer_.mutex_);
      ++tokenizer_.stats_.untokenizable;
      lock.unlock();
      return finish({});
    }
    std::vector<Token> tokens;
    std::string error = reply.failure;
    if (reply.status == 200) {
      try {
        tokens = read_tokenize_reply(reply.body);
      } catch (const std::runtime_error& bad) {
        error = bad.what();
      }
    } else if (reply.status != 0) {
      error = fmt::format("status {}{}", reply.status, reply.status == 401 ? "; check --engine-api-key-file" : "");
    }
    if (error.empty()) {
      tokenizer_.record_success(model(), *server_);
    } else {
      tokenizer_.record_failure(*server_, error);
      if (!reply.timed_out && ask_next()) return;
      tokenizer_.record_fallback(model());
    }
    finish(std::move(tokens));
  }

  /// Such a reply must not open a breaker, or one client could turn tokenizing off for all.
  bool is_clients_fault(int status) const {
    const bool clients_key = tokenizer_.authorization_.empty() && tokenizer_.options_.token.empty();
    return status == 400 || status == 413 || status == 422 || (clients_key && (status == 401 || status == 403));
  }

  void finish(std::vector<Token> tokens) { std::exchange(done_, nullptr)(std::move(tokens)); }

  Tokenizer& tokenizer_;
  http::Client& client_;
  const InferenceRequest& request_;
  Choice survey_;
  std::string_view authorization_;
  Done done_;
  int attempts_ = 0;
  const Url* server_ = nullptr;
  std::unique_ptr<http::Call> call_;
};

Tokenizer::Tokenizer(const ProxyOptions& options, Dispatcher& dispatcher) : options_(options), dispatcher_(dispatcher) {
  if (!options.engines.api_key.empty()) authorization_ = "Bearer " + options.engines.api_key;
  if (options.tokenizer_url.empty()) return;
  server_ = Url::parse(options.tokenizer_url);
  if (server_->path.ends_with("/tokenize")) server_->path.resize(server_->path.rfind('/'));
}

std::unique_ptr<http::Call> Tokenizer::tokenize(http::Client& client, const InferenceRequest& request,
                                                const Query& query, std::string_view client_authorization, Done done) {
  if (!options_.tokenize || !request.tokens.empty()) return nullptr;
  if (!request.tokenizable()) {
    const std::lock_guard lock(mutex_);
    ++stats_.untokenizable;
    return nullptr;
  }
  Choice survey = dispatcher_.survey({.model = query.model,
                                      .routing_group = query.routing_group,
                                      .lora_name = query.lora_name,
                                      .needs_url = !server_});
  if (survey.status != 200) return nullptr;
  const std::string_view authorization = authorization_.empty() ? client_authorization : authorization_;
  auto attempts = std::make_unique<Attempts>(*this, client, request, std::move(survey), authorization, std::move(done));
  std::unique_lock lock(mutex_);
  const bool admitted = admit(models_, attempts->model());
  lock.unlock();
  if (admitted && attempts->ask_next()) return attempts;
  lock.lock();
  ++stats_.fallbacks;
  return nullptr;
}

const Url* Tokenizer::pick(const Choice& survey, const Url* tried) {
  const std::size_t count = server_ ? 1 : survey.candidates.size();
  const std::lock_guard lock(mutex_);
  for (std::size_t step = 0; step < count; ++step) {
    const std::size_t i = turn_++ % count;
    if (!server_ && !survey.candidates[i].eligible) continue;
    const Url& server = server_ ? *server_ : *survey.team->members[i].address;
    if ((tried != nullptr && server.origin == tried->origin) || !admit(servers_, server.origin)) continue;
    ++stats_.calls;
    return &server;
  }
  return nullptr;
}

void Tokenizer::record_success(const std::string& model, const Url& server) {
  const std::lock_guard lock(mutex_);
  servers_.erase(server.origin);
  if (models_.erase(model) > 0) log::info("tokenizing for model {} works again", model);
}

void Tokenizer::record_failure(const Url& server, const std::string& error) {
  const std::lock_guard lock(mutex_);
  ++stats_.failures;
  stats_.last_error = fmt::format("POST {}{}/tokenize: {}", server.origin, server.path, error);
  fail(servers_, server.origin);
}

void Tokenizer::record_fallback(const std::string& model) {
  const std::lock_guard lock(mutex_);
  ++stats_.fallbacks;
  if (!models_.contains(model)) log::warn("routing model {} on text, without tokens: {}", model, stats_.last_error);
  fail(models_, model);
}

TokenizerStats Tokenizer::stats() const {
  const std::lock_guard lock(mutex_);
  TokenizerStats stats = stats_;
  for (const auto& [model, breaker] : models_) {
    if (breaker.last_failure() + breaker_lifetime < Clock::now()) continue;
    stats.failing = true;
    stats.breaker_open = stats.breaker_open || breaker.is_open();
  }
  return stats;
}

}  // namespace kvatlas::proxy
