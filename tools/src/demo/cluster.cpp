#include "tools/demo/cluster.hpp"

#include <fmt/core.h>
#include <simdjson.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>
#include <thread>

#include "base/stop_signal.hpp"

namespace kvatlas::demo {
namespace {

/// Debian keeps it in sbin, which is not on an ordinary user's path.
std::string find_nats_server() {
  const char* path = std::getenv("PATH");
  std::istringstream folders(fmt::format("{}:/usr/sbin:/usr/local/sbin", path ? path : ""));
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (std::string program = folder + "/nats-server"; access(program.c_str(), X_OK) == 0) return program;
  }
  throw std::runtime_error(
      "the demo needs nats-server, which is not on the PATH. On Debian or Ubuntu, install it with `sudo apt install "
      "nats-server`. Elsewhere, get it from https://nats.io/download/, or run `go install "
      "github.com/nats-io/nats-server/v2@latest` and put ~/go/bin on the PATH");
}

std::string address(int port) { return fmt::format("127.0.0.1:{}", port); }

}  // namespace

Cluster::Cluster(const ClusterOptions& options, PolicyKind policy, const std::string& trace_out) {
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  const std::vector<int> ports = free_ports(options.workers + 3);
  const std::string nats = "nats://" + address(ports[0]);
  const auto answers = [this](const Url& url, std::string_view target) {
    try {
      return client_.fetch(url, {.target = target}).status == 200;
    } catch (const std::runtime_error&) {
      return false;
    }
  };

  children_.emplace_front(
      "nats-server", std::vector<std::string>{find_nats_server(), "-a", "127.0.0.1", "-p", std::to_string(ports[0]),
                                              "-m", std::to_string(ports[1])});
  await("the broker", [&] { return answers(Url::parse("http://" + address(ports[1])), "/healthz"); });

  std::vector<std::string> serve = {self,     "serve", "--listen", address(ports[2]),
                                    "--nats", nats,    "--policy", std::string(to_string(policy))};
  if (!trace_out.empty()) serve.insert(serve.end(), {"--trace-out", trace_out});
  children_.emplace_front("kvatlas serve", serve);
  router_ = Url::parse("http://" + address(ports[2]));
  await("the router", [&] { return answers(router_, "/health"); });

  for (std::uint32_t worker = 0; worker < options.workers; ++worker) {
    const std::string listen = address(ports[3 + worker]);
    children_.emplace_front(
        fmt::format("mock engine {}", worker),
        std::vector<std::string>{self, "mock-engine", "--listen", listen, "--worker", std::to_string(worker), "--model",
                                 std::string(model_name), "--nats", nats, "--no-delay", "--block-size",
                                 std::to_string(options.block_size), "--cache-tokens",
                                 std::to_string(options.cache_tokens)});
    engines_.push_back(Url::parse("http://" + listen));
  }
  for (const Url& engine : engines_) await("the engines", [&] { return answers(engine, "/health"); });
  simdjson::dom::parser parser;
  await("the router to find the engines", [&] {
    std::size_t ready = 0;
    for (const simdjson::dom::element worker : parser.parse(client_.fetch(router_, {.target = "/workers"}).body)) {
      const simdjson::dom::element rank = worker["ranks"].at(0);
      ready += std::string_view(rank["state"]) == "exact" && bool(rank["in_service"]);
    }
    return ready == options.workers;
  });
}

// The engines go first and the broker last, so that none waits for a peer that has left.
Cluster::~Cluster() {
  while (!children_.empty()) children_.pop_front();
}

void Cluster::await_events(std::size_t worker) {
  simdjson::dom::parser parser;
  const http::Reply flushed = client_.fetch(engines_.at(worker), {.method = "POST", .target = "/flush"});
  const std::uint64_t stored = parser.parse(flushed.body)["stored_blocks"];
  await("the cache events", [&] {
    for (const simdjson::dom::element entry : parser.parse(client_.fetch(router_, {.target = "/workers"}).body)) {
      if (simdjson::minify(entry["worker_id"]) != fmt::format("\"{}\"", worker) &&
          simdjson::minify(entry["worker_id"]) != std::to_string(worker)) {
        continue;
      }
      return std::uint64_t(entry["ranks"].at(0)["stored_blocks"]) >= stored;
    }
    return false;
  });
}

void Cluster::check_running() {
  for (Child& child : children_) child.check_running();
}

void Cluster::await(std::string_view what, const std::function<bool()>& condition) {
  constexpr auto patience = std::chrono::seconds(60);
  const Time start = Clock::now();
  while (!condition()) {
    if (stop_requested()) throw Interrupted();
    check_running();
    const Duration waited = Clock::now() - start;
    if (waited > patience) throw std::runtime_error(fmt::format("waited {} s for {}", patience.count(), what));
    std::this_thread::sleep_for(std::min<Duration>(waited / 4, std::chrono::milliseconds(50)));
  }
}

}  // namespace kvatlas::demo
