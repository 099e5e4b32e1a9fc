#include <fmt/format.h>

#include <thread>

#include "base/json.hpp"
#include "base/log.hpp"
#include "tools/cli/router_access.hpp"

namespace kvatlas {
namespace {

constexpr Duration ask_every = std::chrono::milliseconds(250);

struct DrainOptions {
  std::string worker;
  std::string model;
  std::string routing_group;
  std::uint32_t dp_rank = 0;
  const cli::Option* rank_flag = nullptr;
  cli::RouterAccess router;
  bool undo = false;
  bool wait = false;
  Duration timeout{};
};

struct Progress {
  bool done = false;
  std::string text;
};

http::Reply send_order(const DrainOptions& options) {
  Json order{{"instance_id", options.worker}};
  if (!options.model.empty()) order["model_name"] = options.model;
  if (!options.routing_group.empty()) order["routing_group"] = options.routing_group;
  if (options.rank_flag->given()) order["dp_rank"] = options.dp_rank;
  const std::string body = to_text(order);
  return options.router.fetch({"POST", options.undo ? "/undrain" : "/drain", {}, body});
}

Progress read_progress(const DrainOptions& options, const http::Reply& reply) try {
  cli::RouterAccess::check_admitted(reply);
  const Json answer = Json::parse(reply.body);
  if (reply.status != 200) throw std::runtime_error(answer.at("error").get<std::string>());
  const auto requests = answer.at("active_requests").get<std::uint64_t>();
  const auto uncounted = answer.value("uncounted_peers", std::vector<std::string>());
  std::string text = fmt::format("{} request{} in flight", requests, requests == 1 ? "" : "s");
  const auto moving = answer.value("moving_conversations", std::uint64_t{0});
  if (moving > 0) text += fmt::format(", {} conversation{} to move", moving, moving == 1 ? "" : "s");
  if (!uncounted.empty()) text += fmt::format(", and no answer from {}", fmt::join(uncounted, ", "));
  return {requests == 0 && moving == 0 && uncounted.empty(), text};
} catch (const Json::exception&) {
  throw std::runtime_error(fmt::format("{} answered {}; is it `kvatlas serve`?", options.router.url, reply.status));
}

/// Each look repeats the order, which puts the drain back if the router has restarted meanwhile.
Progress look_again(const DrainOptions& options) {
  http::Reply reply;
  try {
    reply = send_order(options);
  } catch (const std::runtime_error&) {
    return {false, fmt::format("no answer from {}", options.router.url)};
  }
  return read_progress(options, reply);
}

int drain(const DrainOptions& options) {
  if (options.undo && options.wait) throw std::invalid_argument("--undo has nothing to wait for; leave out --wait");
  if (options.timeout != Duration() && !options.wait) throw std::invalid_argument("--timeout needs --wait");
  const Time start = Clock::now();
  Progress progress = read_progress(options, send_order(options));
  for (std::string shown; options.wait && !progress.done; progress = look_again(options)) {
    if (options.timeout != Duration() && Clock::now() - start >= options.timeout)
      throw std::runtime_error(fmt::format("--timeout has passed with {}; the worker stays drained", progress.text));
    if (std::exchange(shown, progress.text) != progress.text) log::info("waiting: {}", progress.text);
    std::this_thread::sleep_for(ask_every);
  }
  const char* state = options.undo ? "no longer drained" : "drained";
  fmt::print("{}\n", printable(fmt::format("worker {} is {}: {}", options.worker, state, progress.text)));
  return 0;
}

void declare(cli::Command& command) {
  auto& options = command.state<DrainOptions>();
  command.option("worker", options.worker, "WORKER", "The worker's id, as `kvatlas status` shows it").required();
  command.flag("--wait", options.wait,
               "Return only when the worker has no request in flight and no conversation to move");
  command.option("--timeout", options.timeout, "TIME", "Fail if --wait takes longer than this");
  command.flag("--undo", options.undo, "Send the worker requests again");
  command.option("--model", options.model, "NAME", "Only the worker of this model");
  command.option("--routing-group", options.routing_group, "NAME", "Only the worker in this routing group");
  options.rank_flag = &command.option("--dp-rank", options.dp_rank, "N", "Only this rank");
  options.router.declare(command, "Where any replica of `kvatlas serve` listens");
  command.footer("Example:\n  kvatlas drain w3 --wait && systemctl stop vllm");
  command.run([&options] { return drain(options); });
}

const cli::Registration registration("drain", "Send a worker no new requests, so that it can be stopped", declare);

}  // namespace
}  // namespace kvatlas
