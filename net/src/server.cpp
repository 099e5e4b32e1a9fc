#include "net/server.hpp"

#include <fmt/core.h>
#include <boost/asio/ip/v6_only.hpp>

#include <thread>

#include "base/log.hpp"
#include "net/socket.hpp"
#include "server_connection.hpp"

namespace kvatlas::http {
namespace {

using namespace std::chrono_literals;

/// This many connections over the limit are kept long enough to be told so. Further ones are closed at once.
constexpr std::size_t max_refusals = 256;
constexpr int accepts_per_turn = 128;
constexpr int listen_backlog = 8192;

void listen_on(Acceptor& acceptor, const HostPort& address) {
  try {
    const auto found = tcp::resolver(acceptor.get_executor())
                           .resolve(address.host, std::to_string(address.port), tcp::resolver::numeric_service);
    // For a name with both kinds of address, such as localhost, clients most often try IPv4.
    const auto v4 =
        std::find_if(found.begin(), found.end(), [](const auto& e) { return e.endpoint().address().is_v4(); });
    tcp::endpoint endpoint = *(v4 == found.end() ? found.begin() : v4);
    // [::] means every address of both families, even on a machine that lacks IPv6 or keeps the two apart by default.
    const bool both_families = endpoint.address() == asio::ip::address_v6::any();
    ErrorCode no_ipv6;
    if (both_families) acceptor.open(tcp::v6(), no_ipv6);
    if (no_ipv6) endpoint.address(asio::ip::address_v4::any());
    if (acceptor.is_open()) {
      acceptor.set_option(asio::ip::v6_only(false));
    } else {
      acceptor.open(endpoint.protocol());
    }
    tune_socket(acceptor.native_handle());
    acceptor.set_option(Acceptor::reuse_address(true));
    acceptor.non_blocking(true);
    acceptor.bind(endpoint);
    acceptor.listen(listen_backlog);
  } catch (const boost::system::system_error& error) {
    throw std::runtime_error(fmt::format("cannot listen on {}: {}", address.text(), error.code().message()));
  }
}

/// One timer checks every connection of a loop, which costs less than a timer for each read and write.
void sweep(ServerShard& shard) {
  const Time now = Clock::now();
  for (ServerConnection* connection : shard.connections) connection->enforce_deadline(now);
  const ServerLimits& limits = shard.options.limits;
  const Duration period = std::min({limits.client_timeout / 4, limits.idle_timeout / 4, Duration(1s)});
  shard.sweep_timer.start(std::max<Duration>(period, 1ms), [&shard] { sweep(shard); });
}

/// False if no connection of the loop has been idle for that long.
bool end_longest_idle(ServerShard& shard, Duration at_least) {
  ServerConnection* longest = nullptr;
  Time earliest = Clock::now() - at_least;
  for (ServerConnection* connection : shard.connections) {
    if (const auto since = connection->idle_since(); since && *since <= earliest && !connection->has_input()) {
      longest = connection;
      earliest = *since;
    }
  }
  if (longest != nullptr) longest->give_way();
  return longest != nullptr;
}

Task<> serve(std::unique_ptr<ServerConnection> connection) { co_await connection->serve(); }

}  // namespace

class Server::Impl {
 public:
  Impl(LoopGroup& loops, ServerOptions options, Handler handler)
      : options_(std::move(options)), handler_(std::move(handler)), first_loop_(loops[0]) {
    if (!options_.buffers) options_.buffers = std::make_shared<BufferBudget>(options_.limits.max_buffered_bytes);
    raise_file_limit();
    first_loop_.call([&] { listen_on(acceptor_, options_.listen); });
    port = acceptor_.local_endpoint().port();
    protocol_ = acceptor_.local_endpoint().protocol();
    for (std::size_t i = 0; i < loops.size(); ++i)
      shards_.emplace_back(new ServerShard{loops[i], options_, handler_, counters});
    on_each_loop(sweep);
    first_loop_.call([&] { shards_[0]->tasks.spawn(accept_until_closed()); });
  }

  ~Impl() {
    stop_listening();
    on_each_loop([](ServerShard& shard) {
      shard.sweep_timer.cancel();
      for (ServerConnection* connection : shard.connections) connection->close();
    });
    for (const auto& shard : shards_) shard->loop.call(shard->tasks.join());
  }

  bool drain(Duration timeout) {
    const Time deadline = Clock::now() + timeout;
    stop_listening();
    on_each_loop([](ServerShard& shard) {
      shard.draining = true;
      for (ServerConnection* connection : shard.connections) connection->wake_if_idle();
    });
    do {
      std::this_thread::sleep_for(5ms);
    } while (counters.connections > 0 && Clock::now() < deadline);
    return counters.connections == 0;
  }

  std::size_t buffered_bytes() const { return options_.buffers->used(); }

  std::uint16_t port = 0;
  ServerCounters counters;

 private:
  void on_each_loop(const std::function<void(ServerShard&)>& action) {
    for (const auto& shard : shards_) shard->loop.call([&] { action(*shard); });
  }

  void stop_listening() {
    first_loop_.call([&] {
      if (!acceptor_.is_open()) return;
      accept_waiting();
      acceptor_.close();
      closed_.notify();
    });
    while (seeking_room_ > 0) std::this_thread::sleep_for(1ms);
  }

  Task<> accept_until_closed() {
    while (acceptor_.is_open()) {
      if (const ErrorCode failure = accept_waiting()) {
        log::warn("cannot accept a connection: {}; raise the limit on open files", failure.message());
        co_await closed_.wait(std::stop_token(), 1s);
      } else {
        ErrorCode cancelled;
        co_await acceptor_.async_wait(Acceptor::wait_read, into(cancelled));
      }
    }
  }

  /// Deals the waiting connections out to the loops. It returns an error only for a lack of descriptors or memory.
  ErrorCode accept_waiting() {
    for (int turn = 0; turn < accepts_per_turn; ++turn) {
      ServerShard& shard = *shards_[next_shard_ % shards_.size()];
      ErrorCode error;
      Socket accepted = acceptor_.accept(error);
      const int code = error.value();
      if (error) return code == EMFILE || code == ENFILE || code == ENOBUFS || code == ENOMEM ? error : ErrorCode();

      const std::size_t open = counters.connections;
      if (open >= options_.limits.max_connections + max_refusals) {
        ++counters.refused_connections;
        continue;
      }
      ++counters.connections;
      // A socket belongs to one loop, so it travels as a plain descriptor.
      const int descriptor = accepted.release();
      if (open >= options_.limits.max_connections) {
        ++seeking_room_;
        seek_room(descriptor, next_shard_, 0);
      } else if (&shard.loop == &first_loop_) {
        start(shard, descriptor, true);
      } else {
        shard.loop.post([this, &shard, descriptor] { start(shard, descriptor, true); });
      }
      ++next_shard_;
    }
    return {};
  }

  void start(ServerShard& shard, int descriptor, bool admitted) {
    shard.tasks.spawn(serve(
        std::make_unique<ServerConnection>(shard, Socket(shard.loop.context(), protocol_, descriptor), admitted)));
  }

  /// Takes a connection that is over the limit from loop to loop, until an idle one gives way to it. The first round
  /// spares those that were active a moment ago. After the second, it is refused.
  void seek_room(int descriptor, std::size_t first_shard, std::size_t visited) {
    ServerShard& shard = *shards_[(first_shard + visited) % shards_.size()];
    shard.loop.post([this, &shard, descriptor, first_shard, visited] {
      const bool admitted = end_longest_idle(shard, visited < shards_.size() ? 1s : 0s);
      if (!admitted && visited + 1 < 2 * shards_.size()) return seek_room(descriptor, first_shard, visited + 1);
      if (!admitted) ++counters.refused_connections;
      --seeking_room_;
      start(shard, descriptor, admitted);
    });
  }

  ServerOptions options_;
  const Handler handler_;
  std::vector<std::unique_ptr<ServerShard>> shards_;
  tcp protocol_ = tcp::v4();
  /// Connections that are on their way between the loops.
  std::atomic<std::size_t> seeking_room_ = 0;

  // These live on the first loop.
  EventLoop& first_loop_;
  Acceptor acceptor_{first_loop_.context()};
  Event closed_{first_loop_};
  std::size_t next_shard_ = 0;
};

Server::Server(LoopGroup& loops, ServerOptions options, Handler handler)
    : impl_(std::make_unique<Impl>(loops, std::move(options), std::move(handler))) {}

Server::~Server() = default;

std::uint16_t Server::port() const { return impl_->port; }

ServerStats Server::stats() const {
  const ServerCounters& counters = impl_->counters;
  return {counters.connections, impl_->buffered_bytes(), counters.refused_connections, counters.refused_requests,
          counters.slow_clients};
}

bool Server::drain(Duration timeout) { return impl_->drain(timeout); }

}  // namespace kvatlas::http
