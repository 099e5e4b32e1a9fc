// Answers a browser's CORS preflight with what an engine says, since the engines hold the CORS settings.
//
// A preflight carries no credential, so anyone can send one. It therefore reaches an engine without a body, without the
// engines' key and with only its CORS headers, and it changes no load, history or health.

#include <algorithm>

#include "base/random.hpp"
#include "header_rules.hpp"
#include "proxy/proxy.hpp"

namespace kvatlas {
namespace {

constexpr Duration preflight_timeout = std::chrono::seconds(2);
constexpr std::size_t max_workers_asked = 3;

bool concerns_cors(const http::Header& header) {
  constexpr std::string_view prefix = "access-control-request-";
  return equal_ignoring_case(header.name, "origin") ||
         equal_ignoring_case(header.name.substr(0, prefix.size()), prefix);
}

/// A browser leaves its own headers out of a preflight, so one that names no group may go to any. A drained worker
/// will do if no other is left: the request itself then gets the error that says so.
std::vector<const FleetSource*> workers_to_ask(const FleetView& view, std::string_view group) {
  std::vector<const FleetSource*> workers;
  for (const FleetSource* source : view.sources) {
    if (source->server && (group.empty() || source->key().routing_group == group)) workers.push_back(source);
  }
  if (workers.empty()) return workers;
  std::ranges::rotate(workers, workers.begin() + static_cast<std::ptrdiff_t>(random_word() % workers.size()));
  std::ranges::stable_partition(workers, &FleetSource::in_service);
  workers.resize(std::min(workers.size(), max_workers_asked));
  return workers;
}

void pass_on(http::Exchange& exchange, const http::Reply& reply) {
  std::vector<http::Header> headers;
  for (const auto& [name, value] : reply.headers) headers.push_back({name, value});
  exchange.reply(reply.status, {}, reply.body, headers_for_client(headers));
}

}  // namespace

bool Proxy::is_preflight(const http::Request& request) {
  if (request.method != "OPTIONS") return false;
  const std::string_view length = request.header("content-length");
  const bool has_body = !request.header("transfer-encoding").empty() || (!length.empty() && length != "0");
  return !has_body && !request.header("origin").empty() && !request.header("access-control-request-method").empty();
}

http::Task<> Proxy::answer_preflight(http::Exchange& exchange) {
  const http::Request& request = exchange.request();
  http::ClientRequest upstream{request.method, request.path};
  std::ranges::copy_if(request.headers, std::back_inserter(upstream.headers), concerns_cors);
  const auto view = front_.planner.fleet().view();
  const auto workers = workers_to_ask(*view, request.header(front_.tenant_headers.group));
  if (options_.shadow) exchange.reply(204, {}, {});
  for (const FleetSource* worker : workers) {
    if (exchange.status() != 0 || exchange.hang_up().stop_requested()) break;
    const http::Reply reply = co_await front_.client_for(exchange).fetch(worker->server->address, upstream,
                                                                         preflight_timeout, exchange.hang_up());
    if (reply.status != 0 && reply.status < 500) pass_on(exchange, reply);
  }
  if (exchange.status() == 0) exchange.reply_error(503, "no worker answered the CORS preflight");
  count_reply(exchange);
}

}  // namespace kvatlas
