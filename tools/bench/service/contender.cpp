#include "contender.hpp"

#include <endian.h>
#include <fmt/core.h>
#include <simdjson.h>

#include <atomic>
#include <thread>
#include <zmq.hpp>

#include "base/executor.hpp"
#include "measure.hpp"
#include "net/blocking_client.hpp"

namespace kvatlas::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t connections = 8;

bool is_right(const http::Reply& reply, const Query& query) {
  simdjson::dom::parser parser;
  simdjson::dom::object scores;
  if (reply.status != 200 || parser.parse(reply.body)["scores"].get(scores) != simdjson::SUCCESS) return false;
  std::vector<std::uint32_t> tokens(worker_count);
  for (const auto [worker, ranks] : scores) tokens.at(std::stoul(std::string(worker))) = std::uint64_t(ranks["0"]);
  return tokens == query.expected_tokens;
}

}  // namespace

class Contender::Impl {
 public:
  Impl(const std::string& url, pid_t process, std::uint32_t block_size) : url_(Url::parse(url)) {
    if (clock_getcpuclockid(process, &clock_) != 0) throw std::runtime_error(url + " has no process");
    for (std::uint32_t worker = 0; worker < worker_count; ++worker) {
      // Unlike an engine's PUB socket, this one shows its subscriber arrive, and never drops a message.
      zmq::socket_t& socket = sockets_.emplace_back(context_, zmq::socket_type::xpub);
      socket.set(zmq::sockopt::sndhwm, 0);
      socket.set(zmq::sockopt::linger, 0);
      socket.set(zmq::sockopt::rcvtimeo, 60'000);
      socket.bind("tcp://127.0.0.1:*");
      const std::string body = fmt::format(R"({{"instance_id":{},"model_name":"m","block_size":{},"endpoint":"{}"}})",
                                           worker, block_size, socket.get(zmq::sockopt::last_endpoint));
      const http::Reply reply = post(0, "/register", body);
      if (reply.status != 201) throw std::runtime_error(fmt::format("{} refused a worker: {}", url, reply.body));
    }
    for (zmq::socket_t& socket : sockets_) {
      zmq::message_t subscription;
      if (!socket.recv(subscription)) throw std::runtime_error(url + " did not subscribe");
    }
  }

  void play(const Round& round) {
    const double before = cpu_seconds_once_idle();
    ask(round.queries);
    const double between = cpu_seconds_once_idle();
    publish(round);
    costs.query_cpu_s += between - before;
    costs.ingest_cpu_s += cpu_seconds_once_idle() - between;
  }

  Costs costs;

 private:
  http::Reply post(std::size_t connection, std::string_view target, std::string_view body) {
    return clients_.at(connection).fetch(url_, {.method = "POST", .target = target, .body = body}, 120s);
  }

  /// Watching the clock, unlike asking, costs the service nothing.
  double cpu_seconds_once_idle() const {
    for (double earlier = cpu_seconds(clock_);;) {
      std::this_thread::sleep_for(5ms);
      const double now = cpu_seconds(clock_);
      if (now - earlier < 250e-6) return now;
      earlier = now;
    }
  }

  void ask(const std::vector<Query>& queries) {
    std::vector<http::Reply> replies(queries.size());
    std::atomic<std::size_t> next{0};
    run_in_parallel("ask", connections, connections, [&](std::size_t connection) {
      for (std::size_t i = 0; (i = next++) < queries.size();) replies[i] = post(connection, "/query", queries[i].body);
    });
    for (std::size_t i = 0; i < queries.size(); ++i) costs.wrong_answers += is_right(replies[i], queries[i]) ? 0 : 1;
  }

  void publish(const Round& round) {
    for (const Message& message : round.messages) {
      zmq::socket_t& socket = sockets_[message.worker];
      const std::uint64_t sequence = htobe64(sequences_.at(message.worker)++);
      socket.send(zmq::const_buffer(), zmq::send_flags::sndmore);
      socket.send(zmq::buffer(&sequence, sizeof sequence), zmq::send_flags::sndmore);
      socket.send(zmq::buffer(message.payload));
    }
    const auto deadline = Clock::now() + 120s;
    do {
      if (Clock::now() > deadline) throw std::runtime_error(url_.origin + " lost events");
      cpu_seconds_once_idle();
    } while (!is_right(post(0, "/query", round.marker.body), round.marker));
  }

  const Url url_;
  clockid_t clock_{};
  std::array<http::BlockingClient, connections> clients_;
  zmq::context_t context_;
  std::vector<zmq::socket_t> sockets_;
  std::array<std::uint64_t, worker_count> sequences_{};
};

Contender::Contender(const std::string& url, pid_t process, std::uint32_t block_size)
    : impl_(std::make_unique<Impl>(url, process, block_size)) {}
Contender::~Contender() = default;
void Contender::play(const Round& round) { impl_->play(round); }
const Costs& Contender::costs() const { return impl_->costs; }

}  // namespace kvatlas::bench
