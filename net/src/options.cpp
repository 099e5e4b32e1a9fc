#include "net/options.hpp"

#include <fmt/core.h>

#include "base/request_error.hpp"

namespace kvatlas::http {

void ServerLimits::check_head(std::size_t bytes) const {
  if (bytes > max_head_bytes)
    throw RequestError(431, fmt::format("the request's headers exceed the limit of {} bytes", max_head_bytes));
}

void ServerLimits::check_body(std::uint64_t bytes) const {
  if (bytes > max_body_bytes)
    throw RequestError(413, fmt::format("the request's body exceeds the limit of {} bytes", max_body_bytes));
}

}  // namespace kvatlas::http
