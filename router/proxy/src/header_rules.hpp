// Which headers cross the proxy.
#pragma once

#include "front/options.hpp"
#include "net/message.hpp"

namespace kvatlas {

/// A client's headers, without those that concern its connection or the proxy, or that the proxy sets.
std::vector<http::Header> headers_for_worker(http::Headers headers, const TenantHeaders& tenant, bool has_token);

/// A worker's headers, without those that concern its connection or that the proxy sets.
std::vector<http::Header> headers_for_client(http::Headers headers);

}  // namespace kvatlas
