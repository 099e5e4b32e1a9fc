#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include "tools/cli/command.hpp"

namespace kvatlas::cli {

/// Adds --nats, --namespace and the flags for credentials and TLS, and returns --nats. All but the URL are also read
/// from the environment by commands that are not services. Options declared later go under the heading "Options".
Option& add_nats_flags(Command& command, NatsOptions& nats, const char* url_help);

}  // namespace kvatlas::cli
