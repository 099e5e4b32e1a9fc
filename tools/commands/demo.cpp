#include "tools/demo/demo.hpp"

#include <kvatlas/events/hashing.hpp>

#include "tools/cli/command.hpp"

namespace kvatlas {
namespace {

void declare(cli::Command& command) {
  auto& options = command.state<demo::DemoOptions>();
  demo::ClusterOptions& cluster = options.cluster;
  command.option("--trace", options.trace, "FILE",
                 "A trace as for `kvatlas simulate`, in place of generated conversations");
  command.option("--workers", cluster.workers, "N", "How many mock engines to start").range(1, 256);
  command.option("--cache-tokens", cluster.cache_tokens, "N", "Each engine's cache").range(1);
  command.option("--block-size", cluster.block_size, "N", "Tokens in a block").range(1, max_block_size);
  command
      .option("--in-flight", options.in_flight, "N", "Requests at a time; at 1, each waits for the last one's events")
      .range(1, 128);
  command.option("--trace-out", options.trace_out, "FILE",
                 "Write the prefix-aware pass as a trace for `kvatlas simulate`");
  command.flag("--json", options.json, "Print one JSON object");
  command.run([&options] {
    demo::run_demo(options);
    return 0;
  });
}

const cli::Registration registration("demo", "Compare round robin with prefix-aware routing on a local mock fleet",
                                     declare);

}  // namespace
}  // namespace kvatlas
