#include "log/replay.hpp"

#include <kvatlas/events/hashing.hpp>

#include <algorithm>
#include <stdexcept>

#include "routing/select/keyed_hash.hpp"
#include "tools/cli/nats_flags.hpp"

namespace kvatlas {
namespace {

void check(const logs::ReplayOptions& options) {
  if (!options.query_file.empty() && !options.prefixes.empty()) {
    throw std::invalid_argument("give --query or --prefix, not both");
  }
  if (options.hold && options.nats.url.empty()) throw std::invalid_argument("--hold needs --nats");
  if ((options.query_file == "-" || options.prefixes == "-") && std::ranges::count(options.files, "-") > 0) {
    throw std::invalid_argument("standard input can hold the log or the queries, not both");
  }
}

const cli::Registration registration("replay", "Summarise, query or republish event logs", [](cli::Command& command) {
  auto& options = command.state<logs::ReplayOptions>();
  auto& engine = command.state<std::string>() = "vllm";
  command
      .option("files", options.files, "FILE", "Logs of kvatlas or of Dynamo: plain, gzip or zstd; - is standard input")
      .required();
  command.option("--query", options.query_file, "FILE",
                 "Print only the reply to each line, a /query body, as of the end");
  command.option("--prefix", options.prefixes, "PROMPT",
                 "Show when and where it was stored and removed: token ids such as 1,2,3, a request record's "
                 "prefix_hash, or a file as for --query");
  auto& key = command.state<std::string>();
  command.secret("--trace-key", key, "Holds the router's key, which a prefix_hash needs");
  command.option("--until", options.until, "TIME",
                 "End there: a time such as 2026-03-01T12:00:05Z, or a span from the start such as 1500ms, 90s or 5m");
  command.option("--speed", options.speed, "X", "Play at X times the recorded pace; by default as fast as possible")
      .range(0);
  command.flag("--hold", options.hold, "With --nats, keep the workers alive after the end, until stopped");
  command.flag("--json", options.json, "Print one JSON object");

  command.heading("For logs that do not say");
  command.option("--model", options.model, "NAME", "The model");
  command.option("--block-size", options.block_size, "N", "Tokens in a block").range(1, max_block_size);
  command.option("--engine", engine, "NAME", "Whose raw frames they are").choices({"vllm", "sglang", "trtllm"});

  cli::add_nats_flags(command, options.nats, "Republish to this broker, as if the workers were live");
  command.footer(
      "Examples:\n"
      "  kvatlas replay kv*.jsonl\n"
      "  kvatlas replay kv.jsonl --query prompts.jsonl --until 90s\n"
      "  kvatlas replay dynamo.jsonl.gz --model llama --block-size 16 --nats nats://127.0.0.1:4222 --speed 10");
  command.run([&options, &engine, &key] {
    check(options);
    if (!key.empty())
      options.encrypt = [keyed = std::make_shared<KeyedHash>(key)](auto hash) { return (*keyed)(hash); };
    options.engine = parse_engine_kind(engine);
    return logs::replay(options);
  });
});

}  // namespace
}  // namespace kvatlas
