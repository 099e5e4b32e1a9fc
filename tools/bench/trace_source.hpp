// The traffic that a benchmark plays.
#pragma once

#include <charconv>

#include "tools/workload/generate.hpp"

namespace kvatlas::bench {

/// `source` is a trace file, or a number of chat requests to generate for this many workers.
inline Trace load_trace(const std::string& source, std::size_t workers = 64) {
  WorkloadShape shape = named_workload("chat", workers);
  const char* const end = source.data() + source.size();
  return std::from_chars(source.data(), end, shape.requests).ptr == end ? generate_trace(shape) : read_trace(source);
}

}  // namespace kvatlas::bench
