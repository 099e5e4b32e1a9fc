#pragma once

#include "context.hpp"
#include "routes.hpp"

namespace kvatlas::proxy {

/// Takes one request through the proxy: tokenizing, choosing a worker, retrying, and relaying the reply.
void forward(Context& context, const std::shared_ptr<http::Exchange>& exchange, Route route);

}  // namespace kvatlas::proxy
