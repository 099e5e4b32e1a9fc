#include "log/record.hpp"

#include <kvatlas/events/hashing.hpp>
#include <kvatlas/events/source.hpp>

#include <stdexcept>

#include "tools/cli/nats_flags.hpp"

namespace kvatlas {
namespace {

void check(const logs::RecordOptions& options, const std::vector<const cli::Option*>& engine_flags) {
  if (options.nats.url.empty() == options.address.endpoint.empty()) {
    throw std::invalid_argument("give either --nats or --endpoint");
  }
  for (const cli::Option* flag : engine_flags) {
    if (flag->given() && options.address.endpoint.empty()) {
      throw std::invalid_argument("the flags under \"An engine's stream\" in --help need --endpoint");
    }
  }
  validate(SourceKey{.model = options.model.empty() ? "any" : options.model,
                     .worker = options.worker.empty() ? "any" : options.worker});
  if (options.raw && !options.address.replay_endpoint.empty()) {
    throw std::invalid_argument("--raw keeps only the live messages, so it cannot use --replay-endpoint");
  }
}

const cli::Registration registration(
    "record", "Write a fleet's or an engine's cache events to a log", [](cli::Command& command) {
      auto& options = command.state<logs::RecordOptions>();
      auto& engine = command.state<std::string>() = "vllm";
      command
          .option("--out", options.file.path, "FILE",
                  "The log; compressed if it ends in .gz or .zst; - is standard output")
          .required();
      command.flag("--resume", options.file.resume, "If the log exists, set it aside as rotation does");
      command.option("--model", options.model, "NAME", "The only model to follow on NATS, or the engine's model");
      command.option("--duration", options.duration, "TIME", "Stop after this long");

      command.heading("Rotation");
      command.option("--rotate-bytes", options.file.rotate_bytes, "SIZE",
                     "Start a new file after this much; 0 for never");
      command.option("--rotate-after", options.file.rotate_after, "TIME", "Start a new file after this long");
      command.option("--keep", options.file.keep_files, "N", "Delete this run's earlier files but for the newest N");

      command.heading("An engine's stream");
      command.option("--endpoint", options.address.endpoint, "ZMQ", "Record the engine that publishes there");
      const std::vector<const cli::Option*> engine_flags{
          &command.flag("--bind", options.address.bind, "Listen at the endpoint, for engines that connect"),
          &command.option("--replay-endpoint", options.address.replay_endpoint, "ZMQ",
                          "The engine's replay socket, to fetch its history and fill gaps"),
          &command.option("--engine", engine, "NAME", "Which engine it is").choices({"vllm", "sglang", "trtllm"}),
          &command.option("--worker", options.worker, "ID", "Its name in the log; by default from its topic, or 0"),
          &command
               .option("--block-size", options.engine.block_size, "N",
                       "Tokens in a block; learned from the events by default")
               .range(1, max_block_size),
          &command.flag("--raw", options.raw, "Keep its messages as they came, with the prompts' tokens")};

      cli::add_nats_flags(command, options.nats, "Record every kvatlas publisher on this broker");
      command.footer(
          "Examples:\n"
          "  kvatlas record --nats nats://127.0.0.1:4222 --out kv.jsonl.zst --rotate-after 1h --keep 24\n"
          "  kvatlas record --endpoint tcp://gpu-1:5557 --model llama --worker gpu-1 --out gpu-1.jsonl");
      command.run([&options, &engine, engine_flags] {
        check(options, engine_flags);
        options.engine.kind = parse_engine_kind(engine);
        logs::record(options);
        return 0;
      });
    });

}  // namespace
}  // namespace kvatlas
