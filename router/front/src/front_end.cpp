#include "front/front_end.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/request_error.hpp"
#include "front/tenant_salt.hpp"
#include "routing/openai/form.hpp"

namespace kvatlas {
namespace {

/// SGLang lets these headers stand in for the body's bootstrap_* fields.
constexpr std::string_view bootstrap_headers[] = {"x-override-bootstrap-host", "x-override-bootstrap-port",
                                                  "x-override-bootstrap-room"};

/// If a gateway adds its value beside a client's, nobody can tell which is which, so different values are refused.
std::optional<std::string_view> trusted_header(const http::Request& request, std::string_view name) {
  std::optional<std::string_view> found;
  if (name.empty()) return found;
  for (const http::Header& header : request.headers) {
    if (!equal_ignoring_case(header.name, name)) continue;
    if (found && found != header.value) {
      throw RequestError(400, fmt::format("the header {} has two values; the gateway must replace a client's", name));
    }
    found = header.value;
  }
  return found;
}

void refuse_bootstrap_headers(const http::Request& request) {
  for (const std::string_view name : bootstrap_headers) {
    if (request.header(name).empty()) continue;
    throw RequestError(400, fmt::format("the header {} is not allowed where tenants are kept apart", name));
  }
}

}  // namespace

FrontEnd::FrontEnd(http::LoopGroup& loops, Planner& the_planner, const EngineAccess& engines, TenantHeaders headers)
    : planner(the_planner),
      tenant_headers(std::move(headers)),
      engine_key(engines.api_key),
      large_bodies(std::max<std::size_t>(2, loops.size())),
      loops_(loops) {
  for (const std::string& name : {tenant_headers.group, tenant_headers.salt}) {
    if (!std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_'; })) {
      throw std::invalid_argument(fmt::format("'{}' is not a header's name, such as x-tenant", name));
    }
  }
  for (std::size_t i = 0; i < loops.size(); ++i)
    clients_.push_back(std::make_unique<http::Client>(loops[i], engines.client));
}

FrontEnd::~FrontEnd() {
  for (std::size_t i = 0; i < loops_.size(); ++i) loops_[i].call([&] { clients_[i].reset(); });
}

api::Tenant FrontEnd::read_tenant(const http::Request& request) const {
  const auto salt = trusted_header(request, tenant_headers.salt);
  return {.routing_group = trusted_header(request, tenant_headers.group).value_or(""),
          .salt = salt ? tenant_salt(*salt) : std::string(),
          .own_group_only = !tenant_headers.group.empty()};
}

http::Task<Plan> FrontEnd::make_plan(http::Exchange& exchange, Route route, std::string_view id) {
  const http::Request& request = exchange.request();
  IncomingRequest incoming{route, request.path, request.header("content-type"), request.body, id};
  incoming.tenant = read_tenant(request);
  incoming.refuses_transfers = !tenant_headers.group.empty() || !tenant_headers.salt.empty();
  if (incoming.refuses_transfers) refuse_bootstrap_headers(request);
  // An upload is read where it lies, and takes no further memory.
  const bool is_upload = request.body.starts_with("--") && form_kind(incoming.content_type) == FormKind::multipart;
  if (!is_upload) LargeBodies::count_memory(exchange, request.body);

  std::optional<Plan> plan;
  const auto read = [&] { plan.emplace(planner, incoming); };
  co_await large_bodies.run(exchange, request.body, read);
  co_return std::move(*plan);
}

http::Task<> FrontEnd::tokenize(Plan& plan, http::Exchange& exchange, std::string_view client_authorization) {
  const std::string_view authorization = engine_key.empty() ? client_authorization : engine_key.bearer();
  std::optional<TokenizeCall> call;
  const auto prepare = [&] { call = plan.next_tokenize_call(Clock::now()); };
  while (plan.may_tokenize()) {
    co_await large_bodies.run(exchange, plan.request().body, prepare);
    if (!call) break;
    http::ClientRequest request{"POST", call->server.path, {}, call->body};
    if (!authorization.empty()) request.headers.push_back({"authorization", authorization});
    const http::Reply reply =
        co_await client_for(exchange).fetch(*call->server.url, request, call->timeout, exchange.hang_up());
    if (exchange.hang_up().stop_requested()) break;
    call.reset();
    LargeBodies::count_memory(exchange, reply.body);
    const auto take = [&] {
      plan.take_tokenize_reply({reply.status, reply.body, reply.failure, reply.mishap == http::Mishap::timed_out},
                               Clock::now());
    };
    co_await large_bodies.run(exchange, reply.body, take);
  }
}

}  // namespace kvatlas
