#pragma once

#include "base/secret.hpp"

namespace kvatlas::api {

struct AccessOptions {
  /// An empty token guards nothing.
  Secret token;
  bool guard_queries = false;
};

}  // namespace kvatlas::api
