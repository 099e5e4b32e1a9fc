#pragma once

#include "router/src/proxy/context.hpp"
#include "router/src/proxy/routes.hpp"

namespace kvatlas::proxy {

/// Takes one request through the proxy: tokenizing, choosing a worker, retrying, and relaying the reply.
void forward(Context& context, const std::shared_ptr<http::Exchange>& exchange, Route route);

}  // namespace kvatlas::proxy
