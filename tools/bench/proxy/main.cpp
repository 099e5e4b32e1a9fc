// The client of the proxy benchmark: it streams a trace's requests as chats, checks each reply, and prints one object.

#include <fmt/core.h>

#include <list>

#include "events/block_hashing.hpp"
#include "measure.hpp"
#include "net/client.hpp"
#include "net/socket.hpp"
#include "routing/openai/usage_reader.hpp"
#include "tools/cli/command.hpp"
#include "workload.hpp"

namespace kvatlas::bench {
namespace {

struct Options {
  std::string url;
  std::string workload = "chat";
  std::string trace;
  std::size_t first = 0;
  std::size_t requests = 100;
  std::size_t concurrency = 32;
  std::uint32_t prompt_tokens = 0;
  std::uint32_t output_tokens = 0;
  bool even_outputs = false;
};

/// Each block of the trace is a message, and each token a word that the mock engine reads as one token.
std::string chat_body(const TraceRequest& request) {
  std::vector<Token> tokens;
  fill_tokens(request, tokens);
  std::string body = R"({"model":"m","messages":[)";
  for (std::size_t start = 0; start < tokens.size(); start += trace_block_tokens) {
    const bool is_user = start / trace_block_tokens % 2 == 0;
    body += fmt::format(R"({}{{"role":"{}","content":")", start == 0 ? "" : ",", is_user ? "user" : "assistant");
    for (std::size_t i = start; i < std::min<std::size_t>(start + trace_block_tokens, tokens.size()); ++i) {
      body += ' ';
      for (Token rest = tokens[i] + 1; rest > 0; rest /= 26) body += static_cast<char>('a' + rest % 26);
    }
    body += "\"}";
  }
  return body + fmt::format(R"(],"max_tokens":{},"stream":true,"stream_options":{{"include_usage":true}}}})",
                            request.output_length);
}

Trace choose_requests(const Options& options) {
  const Trace all = load_workload(options.workload, options.trace, 16, 0.25).trace;
  std::size_t all_output = 0;
  for (const TraceRequest& request : all) all_output += request.output_length;
  const auto output_tokens =
      options.even_outputs ? static_cast<std::uint32_t>(all_output / all.size()) : options.output_tokens;
  Trace chosen;
  for (std::size_t i = options.first; i < options.first + options.requests; ++i) {
    TraceRequest& request = chosen.emplace_back(all.at(i % all.size()));
    request.output_length = output_tokens > 0 ? output_tokens : std::max(request.output_length, 1U);
    if (options.prompt_tokens == 0) continue;
    request.input_length = options.prompt_tokens;
    request.hash_ids.resize((options.prompt_tokens + trace_block_tokens - 1) / trace_block_tokens);
    for (std::size_t block = 0; block < request.hash_ids.size(); ++block) request.hash_ids[block] = block;
  }
  return chosen;
}

struct Run {
  http::EventLoop loop;
  http::Client client{loop, {.connect_timeout = std::chrono::seconds(60)}};
  Url url;
  Trace requests;
  std::size_t next = 0;

  std::size_t failed = 0;
  std::string failure;
  std::size_t streams = 0;
  std::size_t most_streams = 0;
  std::uint64_t reads = 0;
  std::uint64_t prompt_tokens = 0;
  std::uint64_t cached_tokens = 0;
  std::uint64_t output_tokens = 0;
  /// The mock engine's words depend on the prompt alone, so this is the same through every faithful proxy.
  std::uint64_t digest = 0;
  std::vector<double> first_token_s;
};

/// Sends one request after another.
class User {
 public:
  explicit User(Run& run) : run_(run) {}

  http::Task<> send_all() {
    while (run_.next < run_.requests.size()) {
      index_ = run_.next++;
      reply_.clear();
      try {
        co_await send_one();
      } catch (const std::runtime_error& failure) {
        ++run_.failed;
        run_.failure = failure.what();
      }
      if (!reply_.empty()) --run_.streams;
    }
  }

 private:
  http::Task<> send_one() {
    const std::string body = chat_body(run_.requests[index_]);
    const http::ClientRequest request{"POST", "/v1/chat/completions", {}, body};
    const double start_s = wall_seconds();
    http::Call call(run_.client);
    co_await call.send(run_.url, request);
    co_await call.read([&](std::string_view data) {
      if (reply_.empty() && !data.empty()) {
        run_.first_token_s.push_back(wall_seconds() - start_s);
        run_.most_streams = std::max(run_.most_streams, ++run_.streams);
      }
      ++run_.reads;
      reply_ += data;
      return true;
    });
    if (!account()) throw std::runtime_error("a wrong reply: " + reply_.substr(0, 300));
  }

  bool account() {
    constexpr std::string_view key = R"("content":" )";
    std::string text;
    std::uint32_t words = 0;
    for (std::size_t at = reply_.find(key); at != std::string::npos; at = reply_.find(key, at), ++words) {
      at += key.size();
      text.append(reply_, at, reply_.find('"', at) - at);
    }
    UsageReader reader;
    reader.feed(reply_);
    const Usage usage = reader.usage();
    run_.digest += hash_bytes(text, index_ + usage.prompt_tokens.value_or(0));
    run_.prompt_tokens += usage.prompt_tokens.value_or(0);
    run_.cached_tokens += usage.cached_tokens.value_or(0);
    run_.output_tokens += words;
    return words == run_.requests[index_].output_length && reply_.ends_with("data: [DONE]\n\n");
  }

  Run& run_;
  std::size_t index_ = 0;
  std::string reply_;
};

http::Task<> run_users(Run& run, std::size_t count) {
  std::list<User> users;
  http::TaskGroup tasks(run.loop);
  while (users.size() < count) tasks.spawn(users.emplace_back(run).send_all());
  co_await tasks.join();
}

int stream(const Options& options) {
  http::raise_file_limit();
  Run run;
  run.url = Url::parse(options.url);
  run.requests = choose_requests(options);
  run.loop.run(run_users(run, std::min(options.concurrency, options.requests)));
  fmt::print(R"({{"requests":{},"failed":{},"failure":{},"digest":"{:016x}","prompt_tokens":{},"cached_tokens":{},)"
             R"("output_tokens":{},"reads":{},"most_streams":{},"first_token_ms":{:.3f}}})"
             "\n",
             run.requests.size(), run.failed, json_string(run.failure), run.digest, run.prompt_tokens,
             run.cached_tokens, run.output_tokens, run.reads, run.most_streams,
             run.first_token_s.empty() ? 0 : percentile(run.first_token_s, 50) * 1000);
  return 0;
}

const cli::Registration registration("stream", "Stream chats from mock engines", [](cli::Command& command) {
  auto& options = command.state<Options>();
  command.option("--url", options.url, "URL", "A proxy or a mock engine of the model m").required();
  command.option("--workload", options.workload, "NAME", "chat, agents or branching");
  command.option("--trace", options.trace, "FILE", "A trace, in place of generated traffic");
  command.option("--first", options.first, "N", "Requests to skip");
  command.option("--requests", options.requests, "N", "Requests to send").range(1);
  command.option("--concurrency", options.concurrency, "N", "Requests in flight").range(1);
  command.option("--prompt-tokens", options.prompt_tokens, "N", "Give every request the same prompt of this length");
  command.option("--output-tokens", options.output_tokens, "N", "Give every reply this length");
  command.flag("--even-outputs", options.even_outputs, "Give every reply the workload's mean length");
  command.run([&options] { return stream(options); });
});

}  // namespace
}  // namespace kvatlas::bench

int main(int argc, char** argv) { return kvatlas::cli::run_program(argc, argv, ""); }
