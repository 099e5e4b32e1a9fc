#include "forward.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "base/request_error.hpp"
#include "header_rules.hpp"
#include "proxy/usage_reader.hpp"

namespace kvatlas::proxy {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_workers_tried = 32;
constexpr int client_left_status = 499;

/// vLLM refuses a rank that is not behind the URL's own front end, which a rank with a URL to itself always is.
bool wants_rank_header(const Team& team, const Member& member) {
  if (member.key().dp_rank == 0) return true;
  bool has_other_url = false;
  for (const Member& other : team.members) {
    if (&other == &member) continue;
    if (other.url == member.url) return true;
    has_other_url = has_other_url || other.key().worker == member.key().worker;
  }
  return !has_other_url;
}

/// The exchange's hang-up callback owns it, so it ends with the reply or the connection, whichever ends first. Its
/// members then cancel the worker's request and release the load.
class Forward final : http::ReplyReader {
 public:
  Forward(Context& context, std::shared_ptr<http::Exchange> exchange, Route route)
      : context_(context), exchange_(std::move(exchange)), route_(route), watchdog_(exchange_->loop()) {
    ++context_.active_requests;
    request_id_ = request().header(request_id_header);
    if (request_id_.empty()) request_id_ = context_.new_request_id();
  }

  ~Forward() {
    context_.count_reply(exchange_->status() == 0 ? client_left_status : exchange_->status());
    --context_.active_requests;
  }

  void start() {
    try {
      read_body();
    } catch (const RequestError& error) {
      return refuse(error.status(), error.what());
    }
    if (routes_on_prompt()) {
      if (route_ == Route::conversation) prompt_.has_messages = false;
      call_ = context_.tokenizer.tokenize(context_.client_for(*exchange_), prompt_, query(),
                                          context_.client_authorization(request()), [this](std::vector<Token> tokens) {
                                            if (!tokens.empty()) std::string().swap(prompt_.text);
                                            prompt_.tokens = std::move(tokens);
                                            dispatch();
                                          });
    }
    if (!call_) dispatch();
  }

 private:
  const http::Request& request() const { return exchange_->request(); }
  Time now() const { return exchange_->loop().now(); }
  bool routes_on_prompt() const { return route_ != Route::other && route_ != Route::stored_response; }

  void read_body() {
    const std::string_view body = request().body;
    const std::string_view type = request().header("content-type");
    const std::string_view salt = context_.trusted_salt(request());
    // A tenant must not shed its salt by mislabelling its body.
    const bool is_json = !salt.empty() || body.starts_with('{') || type.find("json") != std::string_view::npos;
    if (!routes_on_prompt() && type.starts_with("multipart/")) {
      prompt_.model = form_model(body);
    } else if (routes_on_prompt() || (is_json && !body.empty())) {
      prompt_ = read_inference_request(body);
      if (!salt.empty()) {
        salted_body_ = with_cache_salt(body, prompt_, salt);
        prompt_.cache_salt = salt;
      }
    }
    home_ = context_.homes.find(route_ == Route::stored_response ? response_id(request().path)
                                                                 : std::string_view(prompt_.previous_response_id));
  }

  Query query() const {
    Query query{.model = prompt_.model, .routing_group = context_.routing_group(request())};
    query.cache_salt = prompt_.cache_salt;
    if (routes_on_prompt()) {
      query.tokens = prompt_.tokens;
      query.text = prompt_.text;
    }
    query.needs_url = !context_.options.shadow;
    query.excluded_urls = tried_urls_;
    query.options.request_id = request_id_;
    return query;
  }

  Choice choose() {
    if (home_ && tried_urls_.empty()) {
      Query pinned = query();
      if (pinned.model.empty()) pinned.model = home_->model;
      pinned.worker = home_->worker;
      pinned.dp_rank = home_->dp_rank;
      Choice choice = context_.dispatcher.route(pinned, now());
      if (choice && choice.member->address) return choice;
      choice.reservation.cancel();
    }
    return context_.dispatcher.route(query(), now());
  }

  void dispatch() {
    try {
      Choice choice = choose();
      const std::string_view group = context_.routing_group(request());
      if (!choice) {
        const bool has_left = choice.status == 404 && context_.recent_models.contains(prompt_.model, group, now());
        return refuse(has_left ? 503 : choice.status, choice.refusal);
      }
      context_.recent_models.note(choice.member->key().model, group, now());
      context_.options.shadow ? score(std::move(choice)) : send(std::move(choice));
    } catch (const std::exception& error) {
      refuse(500, fmt::format("internal error: {}", error.what()));
    }
  }

  void adopt(Choice& choice) {
    source_ = choice.member->source;
    url_ = choice.member->url;
    reservation_ = std::move(choice.reservation);
    rank_ = std::to_string(source_->key().dp_rank);
    cached_tokens_ = std::to_string(choice.decision.cached_tokens);
  }

  /// The choice of worker and the expected hit tell whether someone has sent this prompt before. A client learns them
  /// only if it is allowed in, which without the proxy's own token is for the engine to say.
  bool may_see_choice(int engine_status) const {
    if (engine_status == 401 || engine_status == 403 || engine_status == 407) return false;
    const ProxyOptions& options = context_.options;
    if (options.query_token.empty()) return true;
    if (!options.shadow) return engine_status < 300;
    const auto shows = [&](const std::string& key) {
      return !key.empty() && http::bearer_matches(request().header("authorization"), key);
    };
    return !options.token.empty() || shows(options.query_token) || shows(options.engines.api_key);
  }

  void add_own_headers(std::vector<http::Header>& headers) const {
    if (may_see_choice(status_)) {
      headers.push_back({"x-kvatlas-worker", source_->key().worker});
      headers.push_back({"x-kvatlas-dp-rank", rank_});
      headers.push_back({"x-kvatlas-cached-tokens", cached_tokens_});
    }
    if (http::find_header(headers, request_id_header).empty()) headers.push_back({request_id_header, request_id_});
  }

  void score(Choice choice) {
    adopt(choice);
    reservation_.finish(now());
    const std::string& worker = source_->key().worker;
    const Decision& decision = choice.decision;
    std::vector<http::Header> headers;
    add_own_headers(headers);
    if (!may_see_choice(200)) return exchange_->reply(200, http::json_type, R"({"shadow":true})", headers);
    exchange_->reply(
        200, http::json_type,
        fmt::format(R"({{"shadow":true,"worker_id":{},"dp_rank":{},"prompt_tokens":{},"cached_tokens":{},)"
                    R"("best_cached_tokens":{},"reason":"{}"}})",
                    choice.member->integer_id ? worker : json_string(worker), rank_, decision.prompt_tokens,
                    decision.cached_tokens, decision.best_cached_tokens, decision.reason),
        headers);
  }

  void send(Choice choice) {
    adopt(choice);
    http::ClientRequest upstream{request().method, request().target,
                                 headers_for_worker(request().headers, context_.options),
                                 salted_body_.empty() ? request().body : salted_body_};
    const std::string_view authorization = context_.engine_authorization(request());
    if (!authorization.empty()) upstream.headers.push_back({"authorization", authorization});
    if (wants_rank_header(*choice.team, *choice.member)) upstream.headers.push_back({rank_header, rank_});
    upstream.headers.push_back({request_id_header, request_id_});
    call_ = context_.client_for(*exchange_).send(*choice.member->address, upstream, *this);
    last_heard_ = now();
    watch();
  }

  /// Moves the request to another worker. If it cannot, nothing changes and `why_not` says so.
  bool retry(std::string_view reason, bool reached, std::string& why_not) {
    if ((reached && retries_ >= context_.options.max_retries) || tried_urls_.size() >= max_workers_tried) return false;
    tried_urls_.push_back(url_);
    Choice choice = choose();
    if (!choice) {
      tried_urls_.pop_back();
      why_not = std::move(choice.refusal);
      return false;
    }
    log::debug("request {} leaves worker {}: {}", request_id_, source_->key().worker, reason);
    retries_ += reached;
    ++context_.retries;
    reservation_.cancel();
    send(std::move(choice));
    return true;
  }

  /// Notices a worker that has frozen with its connections open.
  void watch() {
    watchdog_.start(std::min<Duration>(1s, context_.options.reply_timeout), [this] {
      if (paused_) last_heard_ = now();
      if (now() - last_heard_ >= context_.options.reply_timeout) {
        return on_failure({"it sent nothing within --reply-timeout"});
      }
      if (relaying_ && now() - last_heard_ >= context_.options.frozen_timeout && worker_is_unresponsive()) {
        return on_failure({"its reply has stalled, and it does not answer its health checks"});
      }
      std::string why_not;
      if (relaying_ || !worker_is_unresponsive() || !retry("it does not answer", true, why_not)) watch();
    });
  }

  bool worker_is_unresponsive() const {
    const auto view = context_.dispatcher.fleet().view();
    const Team* team = view->team(source_->key().model, source_->key().routing_group);
    return team != nullptr && std::ranges::any_of(team->members, [&](const Member& member) {
             return member.source == source_ && member.health_error.starts_with("not answering");
           });
  }

  void refuse(int status, std::string_view message) {
    call_.reset();
    watchdog_.cancel();
    std::vector<http::Header> headers{{request_id_header, request_id_}};
    if (status == 503) {
      ++context_.unserved;
      headers.push_back({"retry-after", "1"});
    }
    exchange_->reply_error(status, message, headers);
  }

  /// The head waits for the body's first byte. Until then, such as all through the prefill, a retry is possible.
  void on_head(const http::ReplyHead& head) override {
    std::string why_not;
    if (head.status >= 502 && head.status <= 504 && retry("it is unavailable", true, why_not)) return;
    last_heard_ = now();
    status_ = head.status;
    content_length_ = head.content_length;
    is_stream_ = http::find_header(head.headers, "content-type").starts_with("text/event-stream");
    reply_headers_ = headers_for_client(head.headers);
    std::size_t size = 0;
    for (const http::Header& header : reply_headers_) size += header.name.size() + header.value.size();
    reply_header_text_.resize(size);
    char* next = reply_header_text_.data();
    for (http::Header& header : reply_headers_) {
      for (std::string_view* part : {&header.name, &header.value}) {
        *part = {next, part->copy(next, part->size())};
        next += part->size();
      }
    }
  }

  void begin_reply(std::string_view first_piece) {
    relaying_ = true;
    add_own_headers(reply_headers_);
    exchange_->begin(status_, {}, reply_headers_, content_length_);
    if (status_ >= 300) reservation_.cancel();
    if (is_stream_) reservation_.prefill_complete(now());
    if (status_ == 200 && request().path == "/v1/responses") context_.homes.remember(first_piece, source_->key());
    // Thousands of streams may be open at once, and none needs its prompt again.
    is_batch_ = prompt_.is_batch;
    const InferenceRequest freed = std::exchange(prompt_, {});
    std::string().swap(salted_body_);
    exchange_->release_body();
    exchange_->on_writable([this] {
      paused_ = false;
      call_->resume();
    });
  }

  void on_body(std::string_view data, bool last) override {
    last_heard_ = now();
    if (!relaying_) begin_reply(data);
    usage_.feed(data);
    if (!last) {
      paused_ = !exchange_->write(data);
      if (paused_) call_->pause();
      return;
    }
    // A batch's usage is the sum over its prompts, so it says nothing of the one that was routed.
    Usage usage = is_batch_ || !routes_on_prompt() ? Usage() : usage_.usage();
    context_.complete(usage, url_);
    // The load ends first, so that a client's next request finds it gone.
    reservation_.finish(now(), usage);
    watchdog_.cancel();
    exchange_->end(data);
  }

  void on_failure(const http::Failure& failure) override {
    const std::string what = fmt::format("worker {} failed: {}", source_->key().worker, failure.reason);
    if (relaying_) {
      log::warn("request {} is cut short: {}", request_id_, what);
      ++context_.broken_replies;
      call_.reset();
      watchdog_.cancel();
      return exchange_->abort();
    }
    if (!failure.reached) context_.dispatcher.fleet().set_health(url_, false, failure.reason);
    std::string why_not;
    if (retry(failure.reason, failure.reached, why_not)) return;
    reservation_.cancel();
    if (why_not.empty()) return refuse(502, fmt::format("{} (after {} retries)", what, tried_urls_.size()));
    refuse(503, fmt::format("{}; {}", what, why_not));
  }

  Context& context_;
  std::shared_ptr<http::Exchange> exchange_;
  Route route_;
  std::string request_id_;

  // Needed until the reply's first byte.
  InferenceRequest prompt_;
  std::string salted_body_;
  std::optional<SourceKey> home_;
  std::vector<std::string> tried_urls_;
  std::uint32_t retries_ = 0;

  // The present worker.
  std::shared_ptr<CatalogSource> source_;
  std::string url_;
  std::string rank_;
  std::string cached_tokens_;
  Reservation reservation_;

  // Its reply.
  int status_ = 0;
  std::optional<std::uint64_t> content_length_;
  std::string reply_header_text_;
  std::vector<http::Header> reply_headers_;
  UsageReader usage_;
  Time last_heard_;
  bool is_stream_ = false;
  bool is_batch_ = false;
  bool relaying_ = false;
  bool paused_ = false;

  http::Timer watchdog_;
  /// To the tokenizer, then to the worker.
  std::unique_ptr<http::Call> call_;
};

}  // namespace

void forward(Context& context, const std::shared_ptr<http::Exchange>& exchange, Route route) {
  const auto request = std::make_shared<Forward>(context, exchange, route);
  exchange->on_hang_up([&context, request] { ++context.hang_ups; });
  request->start();
}

}  // namespace kvatlas::proxy
