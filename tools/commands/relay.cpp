#include "relay/relay.hpp"

#include "base/stop_signal.hpp"
#include "relay/checkpoint_file.hpp"
#include "tools/cli/nats_flags.hpp"

namespace kvatlas {
namespace {

struct Flags {
  RelayOptions relay;
  std::string engine = "vllm";
  std::string count_copies;
  std::string checkpoint;
  bool no_checkpoint = false;
};

int run_relay(Flags& flags) {
  RelayOptions& options = flags.relay;
  EngineSourceOptions& source = options.source;
  source.engine.kind = parse_engine_kind(flags.engine);
  if (!flags.count_copies.empty()) source.engine.count_copies = flags.count_copies == "true";
  if (flags.no_checkpoint && !flags.checkpoint.empty()) {
    throw std::invalid_argument("give either --checkpoint or --no-checkpoint");
  }
  options.checkpoint = flags.checkpoint;
  if (!flags.no_checkpoint && flags.checkpoint.empty()) {
    options.checkpoint = default_checkpoint_path(options.publisher.nats.name_space, options.publisher.source,
                                                 source.polls() ? options.publisher.info.url : source.address.endpoint);
  }

  catch_stop_signals();
  Relay relay(options);
  while (!stop_requested()) relay.run();
  relay.finish();
  return 0;
}

void declare(cli::Command& command) {
  auto& flags = command.state<Flags>();
  PublisherOptions& publisher = flags.relay.publisher;
  EngineAddress& address = flags.relay.source.address;
  command.service();

  command.heading("Worker");
  command.option("--worker", publisher.source.worker, "ID", "The worker's id").required();
  command.option("--model", publisher.source.model, "NAME", "The model's name, as requests give it").required();
  command.option("--routing-group", publisher.source.routing_group, "NAME", "The worker's routing group");
  const cli::Option& rank = command.option("--dp-rank", publisher.source.dp_rank, "N",
                                           "Its data-parallel rank, if not the one that its events name");
  command.option("--url", publisher.info.url, "URL", "Where the proxy sends this worker's requests");
  command.option("--capacity-blocks", publisher.info.capacity_blocks[0], "N", "How many blocks its device cache holds");

  command.heading("Engine");
  command.option("--endpoint", address.endpoint, "ZMQ",
                 "Its event socket, such as tcp://127.0.0.1:5557. Without it, trtllm is polled at --url");
  command.flag("--bind", address.bind, "Listen at the endpoint, for an engine that dials");
  command.option("--replay-endpoint", address.replay_endpoint, "ZMQ", "Its replay socket, which repairs gaps");
  command.option("--topic", address.topic, "TEXT", "Take only messages with this topic");
  command.option("--engine", flags.engine, "NAME", "Its kind").choices({"vllm", "sglang", "trtllm"});
  command
      .option("--block-size", flags.relay.source.engine.block_size, "N",
              "Tokens in a block, if not learned from the events")
      .range(1, max_block_size);
  command.option("--count-copies", flags.count_copies, "BOOL", "Two stores need two removals; by default only for vLLM")
      .choices({"true", "false"});

  command.heading("Restarts");
  command.option("--forget-after", flags.relay.source.forget_after, "TIME", "When a disconnected engine is forgotten")
      .range(1.5);
  command.option("--checkpoint", flags.checkpoint, "FILE",
                 "Where the mirror is kept; by default in ~/.local/state/kvatlas");
  command.flag("--no-checkpoint", flags.no_checkpoint, "Keep no file");

  cli::add_nats_flags(command, publisher.nats, "The broker to publish on").required();
  command.footer(
      "Example:\n"
      "  kvatlas relay --nats nats://broker:4222 --worker gpu-1 --model llama --url http://gpu-1:8000 \\\n"
      "    --endpoint tcp://127.0.0.1:5557 --bind --replay-endpoint tcp://127.0.0.1:5657");
  command.run([&flags, &rank] {
    flags.relay.learn_rank = !rank.given();
    return run_relay(flags);
  });
}

const cli::Registration registration("relay", "Publish a stock engine's events on NATS", declare);

}  // namespace
}  // namespace kvatlas
