#pragma once

#include "service/serve_options.hpp"

namespace kvatlas {

/// Serves until SIGTERM or SIGINT, and returns the exit status.
int serve(ServeOptions options);

}  // namespace kvatlas
