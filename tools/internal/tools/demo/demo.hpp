// Sends one workload through a fresh cluster twice, with round robin and with the default policy, and prints both.
#pragma once

#include "tools/demo/cluster.hpp"

namespace kvatlas::demo {

struct DemoOptions {
  ClusterOptions cluster;
  /// If it is empty, a workload is generated.
  std::string trace;
  std::uint32_t in_flight = 8;
  std::string trace_out;
  bool json = false;
};

void run_demo(const DemoOptions& options);

}  // namespace kvatlas::demo
