#include "header_rules.hpp"

#include <algorithm>

#include "front/routed_request.hpp"
#include "net/header_lists.hpp"

namespace kvatlas {
namespace {

constexpr std::string_view connection_headers[] = {
    "connection", "keep-alive", "content-length",      "transfer-encoding",  "te",
    "trailer",    "upgrade",    "proxy-authorization", "proxy-authenticate", "proxy-connection"};

std::vector<http::Header> without(http::Headers headers, std::initializer_list<std::string_view> names) {
  const std::vector<std::string_view> listed = http::list_items(headers, "connection");
  std::vector<http::Header> kept;
  kept.reserve(headers.size() + 4);
  for (const http::Header& header : headers) {
    const auto matches = [&](std::string_view name) { return equal_ignoring_case(header.name, name); };
    const bool dropped = std::ranges::any_of(connection_headers, matches) || std::ranges::any_of(names, matches);
    if (!dropped && std::ranges::none_of(listed, matches)) kept.push_back(header);
  }
  return kept;
}

}  // namespace

std::vector<http::Header> headers_for_worker(http::Headers headers, const TenantHeaders& tenant, bool has_token) {
  return without(headers, {"host", "expect", "authorization", request_id_header, rank_header, tenant.group, tenant.salt,
                           has_token ? "x-api-key" : ""});
}

std::vector<http::Header> headers_for_client(http::Headers headers) {
  return without(headers, {worker_reply_header, rank_reply_header, hit_reply_header});
}

}  // namespace kvatlas
