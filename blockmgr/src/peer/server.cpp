#include "server.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "handshake.hpp"

namespace kvatlas::blockmgr::peer {

Server::Server(const Self& self, const HostPort& address) : self_(self), listener_(address) {
  acceptor_.post_or_throw([this] {
    while (auto stream = listener_.accept()) admit(std::move(stream));
  });
}

Server::~Server() {
  listener_.shut_down();
  acceptor_.close();
  const std::lock_guard guard(mutex_);
  for (const auto& visitor : visitors_) visitor->stream->shut_down();
}

void Server::lend_through(Lend lend) {
  std::unique_lock lock(mutex_);
  lend_ = nullptr;
  for (const auto& visitor : visitors_) {
    if (!visitor->idle_since) visitor->stream->shut_down();
  }
  reply_ended_.wait(lock, [&] { return replies_ == 0; });
  lend_ = std::move(lend);
}

void Server::admit(std::unique_ptr<Stream> stream) {
  const std::lock_guard guard(mutex_);
  if (visitors_.size() >= max_connections) {
    const auto idlest = std::ranges::min_element(
        visitors_, {}, [](const auto& visitor) { return visitor->idle_since.value_or(Time::max()); });
    if (!(*idlest)->idle_since) return;
    (*idlest)->stream->shut_down();
    visitors_.erase(idlest);
  }
  // A stranger counts as the idlest, so that no number of them can push out a peer.
  const auto visitor = std::make_shared<Visitor>(Visitor{std::move(stream), Time::min()});
  const bool is_served = connections_.post([this, visitor] {
    try {
      serve(*visitor);
    } catch (const std::exception& error) {
      log::debug("a peer's connection has ended: {}", error.what());
    }
    const std::lock_guard leaving(mutex_);
    visitors_.remove(visitor);
  });
  if (is_served) visitors_.push_back(visitor);
}

void Server::serve(Visitor& visitor) {
  Stream& stream = *visitor.stream;
  stream.set_deadline(Clock::now() + stall_limit);
  shake_hands(stream, Side::server, self_.key, self_.wants_tls);
  std::string nixl_peer;
  while (true) {
    stream.set_deadline(Clock::now() + idle_limit);
    Request request;
    stream.receive_all(request);
    stream.set_deadline(Clock::now() + stall_limit);
    answer({stream, self_.blocks, self_.nixl.get(), nixl_peer}, request, self_.epoch, *begin_reply(visitor));
  }
}

std::shared_ptr<const Lend> Server::begin_reply(Visitor& visitor) {
  const std::lock_guard guard(mutex_);
  if (!lend_) return std::make_shared<const Lend>([](std::span<const SequenceHash>) { return Loan{}; });
  visitor.idle_since.reset();
  ++replies_;
  return {new Lend(lend_), [this, &visitor](const Lend* lend) {
            delete lend;
            const std::lock_guard ending(mutex_);
            visitor.idle_since = Clock::now();
            --replies_;
            reply_ended_.notify_all();
          }};
}

}  // namespace kvatlas::blockmgr::peer
