#include <fmt/core.h>

#include <utility>

#include "api/routes.hpp"
#include "base/request_error.hpp"
#include "events/dynamo/router_event.hpp"

namespace kvatlas::api {
namespace {

/// Each holds one source's events in memory.
constexpr int max_concurrent_dumps = 4;

/// Streams /dump one source at a time. Each is rendered on another loop, once the client has taken the one before.
class Dump : public std::enable_shared_from_this<Dump> {
 public:
  Dump(Call call, const Backend& backend, std::atomic<int>& running)
      : call_(std::move(call)), view_(backend.fleet.view()), listings_(backend.listings), running_(running) {
    ++running_;
  }
  ~Dump() { --running_; }

  void start() {
    call_.exchange->begin(200, http::json_type);
    send("{");
  }

 private:
  void send(const std::string& text) {
    http::Exchange& exchange = *call_.exchange;
    if (next_ == view_->members.size()) {
      (*call_.meter)(200, Clock::now() - call_.start);
      exchange.end(text + (next_ == 0 ? "}" : "]}}"));
    } else if (text.empty() || exchange.write(text)) {
      render_next();
    } else if (exchange.open()) {
      waiting_ = true;
      exchange.on_writable([self = shared_from_this()] {
        if (std::exchange(self->waiting_, false)) self->render_next();
      });
    }
  }

  void render_next() {
    if (!call_.exchange->open()) return;
    listings_.post([self = shared_from_this(), home = &call_.exchange->loop()]() mutable {
      std::string text = self->render(*self->view_->members[self->next_]);
      home->post([self = std::move(self), text = std::move(text)] {
        ++self->next_;
        self->send(text);
      });
    });
  }

  std::string render(const Member& member) {
    const SourceKey& key = member.key();
    std::string text;
    const Team* team = view_->team(key.model, key.routing_group);
    if (team != team_) {
      const auto& sizes = team->pool->block_sizes();
      text = fmt::format(R"({}{}:{{"block_size":{},"events":[)", team_ == nullptr ? "" : "]},",
                         json_string(key.model + ":" + key.routing_group), sizes.empty() ? 0 : sizes.front());
      team_ = team;
      team_has_events_ = false;
    }
    std::string events = "[";
    RouterEventWriter writer(events, member.integer_id ? key.worker : json_string(key.worker), key.dp_rank);
    member.source->dump(writer);
    if (events.size() > 1) text.append(std::exchange(team_has_events_, true) ? "," : "").append(events, 1);
    return text;
  }

  const Call call_;
  const std::shared_ptr<const FleetView> view_;
  http::EventLoop& listings_;
  std::atomic<int>& running_;
  std::size_t next_ = 0;
  const Team* team_ = nullptr;
  bool team_has_events_ = false;
  bool waiting_ = false;
};

}  // namespace

void add_index_routes(RouteTable& routes, const Backend& backend) {
  const auto add_query = [&](std::string_view path, auto* answer_body) {
    routes.add("POST", path, Access::query, [&backend, answer_body](const Call& call) {
      Answer answer;
      answer.status = answer_body(backend.fleet.catalog(), call.request().body, answer.body, backend.query_options);
      call.answer(answer);
    });
  };
  add_query("/query", answer_query);
  add_query("/query_by_hash", answer_query_by_hash);

  routes.add("GET", "/dump", Access::guarded, [&backend](const Call& call) {
    static std::atomic<int> running{0};
    if (running >= max_concurrent_dumps) {
      throw RequestError(503, fmt::format("{} dumps are under way; try again later", max_concurrent_dumps));
    }
    std::make_shared<Dump>(call, backend, running)->start();
  });
}

}  // namespace kvatlas::api
