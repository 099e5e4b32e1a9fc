#include "transport/zmq/socket_turns.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <system_error>
#include <utility>

namespace kvatlas {
namespace {

bool watch(int epoll, int descriptor) {
  epoll_event event{.events = EPOLLIN, .data = {.fd = descriptor}};
  return epoll_ctl(epoll, EPOLL_CTL_ADD, descriptor, &event) == 0;
}

}  // namespace

SocketTurns::SocketTurns() : epoll_(epoll_create1(EPOLL_CLOEXEC)), wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (watch(epoll_, wake_)) return;
  const int error = errno;
  close(epoll_);
  close(wake_);
  throw std::system_error(error, std::generic_category(), "cannot wait for ZMQ sockets");
}

SocketTurns::~SocketTurns() {
  close(epoll_);
  close(wake_);
}

void SocketTurns::add(int descriptor, Turn turn) {
  if (!watch(epoll_, descriptor))
    throw std::system_error(errno, std::generic_category(), "cannot wait for a ZMQ socket");
  turns_[descriptor] = std::make_shared<Turn>(std::move(turn));
  give_turn(descriptor);
}

void SocketTurns::remove(int descriptor) {
  pause(descriptor);
  turns_.erase(descriptor);
  ready_.erase(descriptor);
}

void SocketTurns::pause(int descriptor) const { epoll_ctl(epoll_, EPOLL_CTL_DEL, descriptor, nullptr); }

void SocketTurns::resume(int descriptor) const { watch(epoll_, descriptor); }

void SocketTurns::run(std::chrono::milliseconds timeout) {
  std::array<epoll_event, 256> events;
  const int count =
      epoll_wait(epoll_, events.data(), events.size(), ready_.empty() ? static_cast<int>(timeout.count()) : 0);
  for (int i = 0; i < count; ++i) {
    eventfd_t wakes = 0;
    if (events[i].data.fd == wake_) {
      eventfd_read(wake_, &wakes);
    } else {
      give_turn(events[i].data.fd);
    }
  }
  for (const int descriptor : std::exchange(ready_, {})) {
    const auto found = turns_.find(descriptor);
    if (found == turns_.end()) continue;
    const std::shared_ptr<Turn> turn = found->second;
    if ((*turn)()) give_turn(descriptor);
  }
}

void SocketTurns::wake() const { eventfd_write(wake_, 1); }

}  // namespace kvatlas
