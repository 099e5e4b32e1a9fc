#include <fmt/core.h>

#include <cstdlib>

#include "tools/cli/command.hpp"
#include "tools/transfer_bench/transfer_bench.hpp"

namespace kvatlas {
namespace {

void declare(cli::Command& command) {
  auto& options = command.state<transfer_bench::Options>();
  auto& json = command.state<bool>();
  const char* temporary = std::getenv("TMPDIR");
  options.disk_dir = temporary && *temporary ? temporary : "/var/tmp";
  command.option("--device", options.device, "N", "The GPU to measure").range(0, 1023);
  command.option("--disk-dir", options.disk_dir, "DIR", "A folder on the disk to measure");
  auto& rounds = command.option("--rounds", options.rounds, "N", "How many runs each median is of").range(1, 1000);
  command.flag("--quick", options.quick, "Use little memory and one round: a check, not a measurement");
  command.flag("--json", json, "Print one JSON object");
  command.footer("A full run takes about 3 GB each of GPU and host memory, and 1 GB of disk.");
  command.run([&] {
    if (options.quick && !rounds.given()) options.rounds = 1;
    const auto report = transfer_bench::measure(options);
    fmt::print("{}", json ? to_json(report) : to_text(report));
    return 0;
  });
}

const cli::Registration registration("bench transfer", "Measure how fast blocks move between GPU, host and disk",
                                     declare);

}  // namespace
}  // namespace kvatlas
