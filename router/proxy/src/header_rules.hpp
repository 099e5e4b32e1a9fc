// Which headers cross the proxy.
#pragma once

#include "net/message.hpp"
#include "proxy/options.hpp"

namespace kvatlas::proxy {

inline constexpr std::string_view request_id_header = "x-request-id";
inline constexpr std::string_view rank_header = "x-data-parallel-rank";

/// A client's headers, without those that concern its connection or the proxy, or that the proxy sets.
std::vector<http::Header> headers_for_worker(http::Headers headers, const ProxyOptions& options);

/// A worker's headers, without those that concern its connection or that the proxy sets.
std::vector<http::Header> headers_for_client(http::Headers headers);

}  // namespace kvatlas::proxy
