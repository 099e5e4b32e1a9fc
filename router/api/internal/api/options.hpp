#pragma once

#include <string>

namespace kvatlas::api {

struct AccessOptions {
  /// An empty token guards nothing.
  std::string token;
  bool guard_queries = false;
};

}  // namespace kvatlas::api
