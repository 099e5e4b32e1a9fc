#include <kvatlas/events/hashing.hpp>

#include "tools/cli/nats_flags.hpp"
#include "tools/mock/options.hpp"

namespace kvatlas {
namespace {

void declare(cli::Command& command) {
  auto& options = command.state<mock::Options>();
  command.service();
  command.option("--listen", options.listen, "HOST:PORT", "Where to serve").required();
  command.option("--worker", options.worker, "ID", "The worker's id").required();
  command.option("--model", options.model, "NAME", "The model's name").required();
  command.option("--url", options.url, "URL", "The URL to announce, if routers cannot use that of --listen");
  command.option("--routing-group", options.routing_group, "NAME", "The routing group to announce");
  command.option("--adapter", options.adapters, "NAME", "A LoRA adapter that it also serves").comma_separated();
  command.option("--dp-ranks", options.dp_ranks, "N", "Data-parallel ranks, each with its own cache").range(1, 64);
  command.secret("--api-key", options.api_key, "The bearer token that every request must carry");

  command.heading("Cache");
  command.option("--block-size", options.block_size, "N", "Tokens in a block").range(1, max_block_size);
  command.option("--cache-tokens", options.cache_tokens, "N", "The device tier's size, and the longest prompt");
  command.option("--host-cache-tokens", options.host_cache_tokens, "N", "The host tier's size");
  command.option("--disk-cache-tokens", options.disk_cache_tokens, "N", "The disk tier's size");
  command.option("--disk-dir", options.disk_dir, "DIR", "The disk tier's folder, which outlasts the process");
  command.flag("--no-disk-filter", options.no_disk_filter, "Write a block to disk on its first use, not its second");

  command.option("--peer-listen", options.peer_listen, "HOST:PORT",
                 "Lend blocks to peers here, and fetch theirs; needs KVATLAS_FLEET_KEY");

  command.heading("Simulated compute");
  command.flag("--no-delay", options.no_delay, "Answer as fast as possible");
  command.option("--step-time", options.step_time, "TIME", "What each step takes");
  command.option("--decode-time", options.decode_time, "TIME", "What each decoding request adds to a step");
  command.option("--prefill-rate", options.prefill_rate, "N", "Prompt tokens computed in a second").range(1);

  cli::add_nats_flags(command, options.nats, "Publish cache events to this NATS server");
  command.footer(
      "Example:\n  kvatlas mock-engine --listen 127.0.0.1:8001 --worker w1 --model demo --nats nats://127.0.0.1:4222");
  command.run([&options] { return mock::run(options); });
}

const cli::Registration registration("mock-engine", "Run an OpenAI-compatible worker that needs no GPU", declare);

}  // namespace
}  // namespace kvatlas
