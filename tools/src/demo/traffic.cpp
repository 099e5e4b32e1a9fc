#include "traffic.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <atomic>
#include <charconv>
#include <mutex>
#include <utility>

#include "base/executor.hpp"
#include "base/log.hpp"
#include "base/periodic_task.hpp"
#include "base/stop_signal.hpp"

namespace kvatlas::demo {
namespace {

/// One connection, with its buffers.
class Sender {
 public:
  /// `field` holds the tokens, after the JSON text of the other fields.
  http::Reply post(const Url& url, std::string_view target, std::string_view fields, std::string_view field,
                   const TraceRequest& request) {
    if (stop_requested()) throw Interrupted();
    fill_tokens(request, tokens_);
    constexpr std::size_t most_bytes_per_token = 11;
    const std::string head = fmt::format(R"({{{}, "{}": [)", fields, field);
    body_.resize(std::max(body_.size(), head.size() + tokens_.size() * most_bytes_per_token + 1));
    char* end = std::ranges::copy(head, body_.data()).out;
    for (const Token token : tokens_) {
      end = std::to_chars(end, end + most_bytes_per_token, token).ptr;
      *end++ = ',';
    }
    end[-1] = ']';
    *end++ = '}';
    http::Reply reply = client_.fetch(url, {.method = "POST", .target = target, .body = {body_.data(), end}});
    if (reply.status != 200)
      throw std::runtime_error(fmt::format("{} answered {}: {}", target, reply.status, reply.body));
    return reply;
  }

  http::Reply complete(const Url& url, const TraceRequest& request) {
    const std::uint32_t output = std::max(request.output_length, 1U);
    return post(url, "/v1/completions", fmt::format(R"("model": "{}", "max_tokens": {})", model_name, output), "prompt",
                request);
  }

  /// The tokens that the index shows at one worker.
  std::uint64_t query(const Url& url, const TraceRequest& request, std::size_t worker) {
    const http::Reply reply =
        post(url, "/query", fmt::format(R"("model_name": "{}")", model_name), "token_ids", request);
    const auto matched = parser_.parse(reply.body)["instances"][std::to_string(worker)]["longest_matched"];
    return matched.error() == simdjson::NO_SUCH_FIELD ? 0 : std::uint64_t(matched);
  }

  Traffic compare(const http::Reply& completion, std::uint64_t predicted) {
    const simdjson::dom::element usage = parser_.parse(completion.body)["usage"];
    const std::uint64_t cached = usage["prompt_tokens_details"]["cached_tokens"];
    return {.requests = 1,
            .prompt_tokens = usage["prompt_tokens"],
            .cached_tokens = cached,
            .compared_requests = 1,
            .exact_predictions = cached == predicted};
  }

 private:
  http::BlockingClient client_;
  simdjson::dom::parser parser_;
  std::vector<Token> tokens_;
  std::string body_;
};

std::uint64_t number_in(const http::Reply& reply, std::string_view header) {
  const std::string_view text = reply.header(header);
  std::uint64_t number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) {
    throw std::runtime_error(fmt::format("the router's reply has no number in {}", header));
  }
  return number;
}

}  // namespace

Tally send_trace(Cluster& cluster, const Trace& trace, std::uint32_t in_flight) {
  const Time start = Clock::now();
  Tally tally{.worker_requests = std::vector<std::uint64_t>(cluster.engines().size())};
  std::mutex tally_mutex;
  std::atomic<std::size_t> next = 0;
  const auto send = [&](std::size_t) {
    Sender sender;
    try {
      for (std::size_t index = next++; index < trace.size(); index = next++) {
        const http::Reply reply = sender.complete(cluster.router(), trace[index]);
        const std::size_t worker = number_in(reply, "x-kvatlas-worker");
        const Traffic traffic = sender.compare(reply, number_in(reply, "x-kvatlas-cached-tokens"));
        if (in_flight == 1) cluster.await_events(worker);
        const std::lock_guard lock(tally_mutex);
        tally.traffic += traffic;
        ++tally.worker_requests.at(worker);
      }
    } catch (...) {
      next = trace.size();
      throw;
    }
  };

  const PeriodicTask progress("progress", std::chrono::seconds(5), [&, first = true]() mutable {
    if (std::exchange(first, false)) return;
    log::info("sent {} of {} requests", std::min(next.load(), trace.size()), trace.size());
  });
  try {
    run_in_parallel("sender", in_flight, in_flight, send);
  } catch (const std::exception&) {
    // A process that has ended explains more than the request that failed because of it.
    cluster.check_running();
    throw;
  }
  cluster.check_running();
  tally.seconds = to_seconds(Clock::now() - start);
  return tally;
}

Traffic check_index(Cluster& cluster, std::span<const TraceRequest> requests, std::uint32_t block_size) {
  const std::size_t workers = cluster.engines().size();
  for (std::size_t worker = 0; worker < workers; ++worker) cluster.await_events(worker);
  Sender sender;
  Traffic traffic;
  for (const TraceRequest& request : requests) {
    const std::size_t worker = traffic.requests % workers;
    // An engine computes the block of the prompt's last token again.
    const std::uint64_t usable = std::uint64_t{(request.input_length - 1) / block_size} * block_size;
    const std::uint64_t predicted = std::min(sender.query(cluster.router(), request, worker), usable);
    traffic += sender.compare(sender.complete(cluster.engines()[worker], request), predicted);
    cluster.await_events(worker);
  }
  return traffic;
}

}  // namespace kvatlas::demo
