#include "front/front_end.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas {

FrontEnd::FrontEnd(http::LoopGroup& loops, Planner& the_planner, const EngineAccess& engines, TenantHeaders headers)
    : planner(the_planner), tenant_headers(std::move(headers)), engine_key(engines.api_key), loops_(loops) {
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

void FrontEnd::read_tenant(const http::Request& request, IncomingRequest& incoming) const {
  if (const std::string_view group = request.header(tenant_headers.group); !group.empty())
    incoming.routing_group = group;
  incoming.trusted_salt = request.header(tenant_headers.salt);
}

http::Task<> FrontEnd::tokenize(Plan& plan, http::Exchange& exchange, std::string_view client_authorization) {
  const std::string_view authorization = engine_key.empty() ? client_authorization : engine_key.bearer();
  while (const auto call = plan.next_tokenize_call(Clock::now())) {
    http::ClientRequest request{"POST", call->server.path, {}, call->body};
    if (!authorization.empty()) request.headers.push_back({"authorization", authorization});
    const http::Reply reply =
        co_await client_for(exchange).fetch(*call->server.url, request, call->timeout, exchange.hang_up());
    if (exchange.hang_up().stop_requested()) break;
    plan.take_tokenize_reply({reply.status, reply.body, reply.failure, reply.timed_out}, Clock::now());
  }
}

}  // namespace kvatlas
