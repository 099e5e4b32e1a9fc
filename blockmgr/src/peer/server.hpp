// Serves one rank's blocks to its peers, with a thread for each connection. Every method is thread-safe.
#pragma once

#include <condition_variable>
#include <list>

#include "base/executor.hpp"
#include "exchange.hpp"
#include "fleet_key.hpp"

namespace kvatlas::blockmgr::peer {

/// What a rank's server and client have in common.
struct Self {
  FleetKey key;
  bool wants_tls = false;
  std::uint64_t epoch = 0;
  Blocks blocks;
  std::unique_ptr<Nixl> nixl;
};

class Server {
 public:
  /// Beyond this, the connection that has been idle for longest gives way.
  static constexpr std::size_t max_connections = 256;
  static constexpr std::chrono::minutes idle_limit{2};

  /// `self` must outlive it. Throws as Listener does.
  Server(const Self& self, const HostPort& address);
  ~Server();

  const HostPort& address() const { return listener_.address(); }
  /// As PeerPort::lend_through(). Replies that are under way are cut off.
  void lend_through(Lend lend);

 private:
  struct Visitor {
    std::unique_ptr<Stream> stream;
    /// Nothing while it is being answered.
    std::optional<Time> idle_since;
  };
  using Visitors = std::list<std::shared_ptr<Visitor>>;

  void admit(std::unique_ptr<Stream> stream);
  void serve(Visitor& visitor);
  /// Marks the visitor as being answered for as long as the result lives.
  std::shared_ptr<const Lend> begin_reply(Visitor& visitor);

  const Self& self_;
  Listener listener_;

  std::mutex mutex_;
  std::condition_variable reply_ended_;
  Visitors visitors_;
  Lend lend_;
  std::size_t replies_ = 0;

  Executor connections_{"kvatlas-lend", max_connections, max_connections};
  Executor acceptor_{"kvatlas-peers", 1, 1};
};

}  // namespace kvatlas::blockmgr::peer
