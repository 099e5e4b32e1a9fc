#pragma once

#include <nanobind/stl/variant.h>
#include <kvatlas/transport/nats_options.hpp>

#include "bindings.hpp"

namespace kvatlas::python {

/// A URL, or all the options.
using Nats = std::variant<std::string, NatsOptions>;

/// A URL takes its namespace and credentials from the environment.
NatsOptions to_nats_options(const Nats& nats);

}  // namespace kvatlas::python
