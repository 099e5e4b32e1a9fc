#include "net/server.hpp"

#include "base/log.hpp"
#include "net/socket.hpp"
#include "server_connection.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

namespace kvatlas::http {
namespace {

using namespace std::chrono_literals;

/// This many connections over the limit are kept long enough to be told so. Further ones are closed at once.
constexpr std::size_t max_refusals = 256;
constexpr int accepts_per_turn = 128;

/// One timer checks every connection of a loop, which costs less than a timer for each read and write.
void sweep(ServerShard& shard) {
  for (auto& [connection, owner] : shard.connections) connection->enforce_deadline();
  const ServerLimits& limits = shard.options.limits;
  const Duration period = std::min({limits.client_timeout / 4, limits.idle_timeout / 4, Duration(1s)});
  shard.sweep_timer.start(std::max<Duration>(period, 1ms), [&shard] { sweep(shard); });
}

}  // namespace

class Server::Impl {
 public:
  Impl(LoopPool& loops, ServerOptions options, Handler handler)
      : loops_(loops), options_(std::move(options)), handler_(std::move(handler)), shards_(loops.size()) {
    raise_file_limit();
    const int fd = listen_on(options_.listen);
    on_each_loop([&](std::size_t i) {
      shards_[i].reset(new ServerShard{loops_[i], options_, handler_, counters_});
      sweep(*shards_[i]);
    });
    loops_.run_on(0, [&] {
      listener_.open(fd);
      listener_.want(Watch::readable);
    });
  }

  ~Impl() {
    stop_listening();
    on_each_loop([&](std::size_t i) { shards_[i].reset(); });
    // The callbacks of replies that have just ended are dropped by posted tasks.
    on_each_loop([](std::size_t) {});
  }

  bool drain(Duration timeout) {
    const Time deadline = Clock::now() + timeout;
    stop_listening();
    on_each_loop([&](std::size_t i) {
      shards_[i]->draining = true;
      for (auto& [connection, owner] : shards_[i]->connections) connection->close_if_idle();
    });
    on_each_loop([](std::size_t) {});
    while (counters_->connections > 0 && Clock::now() < deadline) std::this_thread::sleep_for(5ms);
    return counters_->connections == 0;
  }

  std::uint16_t port() const { return options_.listen.port; }
  const ServerCounters& counters() const { return *counters_; }

 private:
  void on_each_loop(const std::function<void(std::size_t)>& action) {
    for (std::size_t i = 0; i < loops_.size(); ++i) loops_.run_on(i, [&] { action(i); });
  }

  void stop_listening() {
    loops_.run_on(0, [&] {
      if (listener_.fd() >= 0) accept();
      pause_.cancel();
      listener_.close();
    });
  }

  void accept() {
    for (int turn = 0; turn < accepts_per_turn; ++turn) {
      const int fd = accept4(listener_.fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (fd >= 0) {
        adopt(fd);
      } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
        log::warn("cannot accept a connection: {}; raise the limit on open files", error_text(errno));
        listener_.want(Watch::none);
        return pause_.start(1s, [this] { listener_.want(Watch::readable); });
      } else {
        return;
      }
    }
  }

  void adopt(int fd) {
    const std::size_t open = counters_->connections;
    const bool admitted = open < options_.limits.max_connections;
    if (!admitted) ++counters_->refused_connections;
    if (open >= options_.limits.max_connections + max_refusals) {
      close(fd);
      return;
    }
    ++counters_->connections;
    ServerShard& shard = *shards_[next_shard_++ % shards_.size()];
    const auto create = [&shard, fd, admitted] {
      auto connection = std::make_unique<ServerConnection>(shard, fd, admitted);
      ServerConnection* key = connection.get();
      shard.connections.emplace(key, std::move(connection));
    };
    if (shard.loop.index() == 0) return create();
    shard.loop.post(create);
  }

  LoopPool& loops_;
  ServerOptions options_;
  Handler handler_;
  std::shared_ptr<ServerCounters> counters_ = std::make_shared<ServerCounters>();
  std::vector<std::unique_ptr<ServerShard>> shards_;
  // These live on the first loop.
  Watch listener_{loops_[0], [this](unsigned) { accept(); }};
  Timer pause_{loops_[0]};
  std::size_t next_shard_ = 0;
};

Server::Server(LoopPool& loops, ServerOptions options, Handler handler)
    : impl_(std::make_unique<Impl>(loops, std::move(options), std::move(handler))) {}

Server::~Server() = default;

std::uint16_t Server::port() const { return impl_->port(); }

ServerStats Server::stats() const {
  const ServerCounters& counters = impl_->counters();
  return {counters.connections, counters.buffered_bytes, counters.refused_connections, counters.refused_requests,
          counters.slow_clients};
}

bool Server::drain(Duration timeout) { return impl_->drain(timeout); }

}  // namespace kvatlas::http
