#include "net/event_loop.hpp"

#include "base/log.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <future>
#include <mutex>
#include <system_error>
#include <utility>

namespace kvatlas::http {
namespace {

int checked(int result, const char* action) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), action);
  return result;
}

/// One failed task must not end every connection of the loop.
template <typename Function>
void run_guarded(Function&& function) {
  try {
    function();
  } catch (const std::exception& error) {
    log::error("a task on an event loop failed: {}", error.what());
  }
}

}  // namespace

/// Level-triggered, so that a short read shows that a socket is empty. An edge-triggered reactor such as Asio's reads
/// once more to find out, which is a third system call for each streamed token.
struct EventLoop::Poller {
  explicit Poller(EventLoop& loop) : wake_up(loop, [&loop](unsigned) { loop.run_posted(); }) {}
  ~Poller() {
    wake_up.close();
    ::close(fd);
  }

  int fd = checked(epoll_create1(EPOLL_CLOEXEC), "cannot create an event loop");
  std::array<epoll_event, 256> events{};
  /// The events that have yet to be delivered.
  int next = 0;
  int count = 0;
  Watch wake_up;
};

struct EventLoop::Mailbox {
  void post(Task task) {
    const std::lock_guard lock(mutex);
    if (wake_up_fd < 0) return;
    tasks.push_back(std::move(task));
    if (tasks.size() == 1) eventfd_write(wake_up_fd, 1);
  }

  std::mutex mutex;
  std::vector<Task> tasks;
  /// Negative once the loop is gone.
  int wake_up_fd = -1;
};

EventLoop::EventLoop(std::size_t index)
    : index_(index),
      now_(Clock::now()),
      poller_(std::make_unique<Poller>(*this)),
      mailbox_(std::make_shared<Mailbox>()) {
  mailbox_->wake_up_fd = checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot create an event loop");
  poller_->wake_up.open(mailbox_->wake_up_fd);
  poller_->wake_up.want(Watch::readable);
}

EventLoop::~EventLoop() {
  std::vector<Task> dropped;
  {
    const std::lock_guard lock(mailbox_->mutex);
    mailbox_->wake_up_fd = -1;
    dropped.swap(mailbox_->tasks);
  }
  dropped.clear();
  poller_->wake_up.close();
}

void EventLoop::run() {
  Poller& poller = *poller_;
  for (stopping_ = false; !stopping_;) {
    int timeout_ms = -1;
    if (!timers_.empty()) {
      const auto wait = std::chrono::ceil<std::chrono::milliseconds>(timers_.begin()->first - Clock::now());
      timeout_ms = static_cast<int>(std::clamp<std::int64_t>(wait.count(), 0, 60'000));
    }
    poller.count = epoll_wait(poller.fd, poller.events.data(), static_cast<int>(poller.events.size()), timeout_ms);
    now_ = Clock::now();
    for (poller.next = 0; poller.next < poller.count;) {
      const epoll_event event = poller.events[poller.next++];
      auto* watch = static_cast<Watch*>(event.data.ptr);
      if (watch == nullptr) continue;
      unsigned ready = Watch::none;
      if (event.events & EPOLLIN) ready |= Watch::readable;
      if (event.events & EPOLLOUT) ready |= Watch::writable;
      if (event.events & EPOLLRDHUP) ready |= Watch::peer_closed;
      if (event.events & (EPOLLERR | EPOLLHUP)) ready = ~0U;
      ready &= watch->interest_;
      if (ready != Watch::none) run_guarded([&] { watch->on_ready_(ready); });
    }
    run_timers();
  }
}

void EventLoop::stop() {
  post([this] { stopping_ = true; });
}

void EventLoop::post(Task task) { mailbox_->post(std::move(task)); }

std::function<void(Task)> EventLoop::poster() const {
  return [mailbox = mailbox_](Task task) { mailbox->post(std::move(task)); };
}

void EventLoop::run_posted() {
  eventfd_t ignored = 0;
  eventfd_read(poller_->wake_up.fd(), &ignored);
  std::vector<Task> tasks;
  {
    const std::lock_guard lock(mailbox_->mutex);
    tasks.swap(mailbox_->tasks);
  }
  for (Task& task : tasks) run_guarded(std::exchange(task, nullptr));
}

void EventLoop::run_timers() {
  if (timers_.empty()) return;
  // A timer started from here on lies after `due`, so one that restarts itself cannot starve the sockets.
  const Time due = Clock::now();
  while (!timers_.empty() && timers_.begin()->first < due) {
    Timer& timer = *timers_.begin()->second;
    timers_.erase(timers_.begin());
    run_guarded(std::exchange(timer.task_, nullptr));
  }
}

void Timer::start(Duration delay, Task task) {
  cancel();
  place_ = loop_.timers_.emplace(Clock::now() + delay, this);
  task_ = std::move(task);
}

void Timer::cancel() {
  if (!task_) return;
  loop_.timers_.erase(place_);
  // The task may own this timer, so it dies last.
  const Task dropped = std::exchange(task_, nullptr);
}

void Watch::open(int fd) {
  close();
  fd_ = fd;
}

void Watch::close() {
  if (fd_ < 0) return;
  // Closing alone would leave it registered while a child process that is being started shares the descriptor.
  want(none);
  EventLoop::Poller& poller = *loop_.poller_;
  for (int i = poller.next; i < poller.count; ++i) {
    if (poller.events[i].data.ptr == this) poller.events[i].data.ptr = nullptr;
  }
  ::close(std::exchange(fd_, -1));
}

void Watch::want(unsigned interest) {
  if (interest == interest_ || fd_ < 0) return;
  epoll_event event{};
  event.data.ptr = this;
  if (interest & readable) event.events |= EPOLLIN;
  if (interest & writable) event.events |= EPOLLOUT;
  if (interest & peer_closed) event.events |= EPOLLRDHUP;
  if (interest == none) {
    epoll_ctl(loop_.poller_->fd, EPOLL_CTL_DEL, fd_, nullptr);
  } else {
    const int operation = interest_ == none ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
    checked(epoll_ctl(loop_.poller_->fd, operation, fd_, &event), "cannot watch a socket");
  }
  interest_ = interest;
}

LoopPool::LoopPool(std::size_t threads) {
  for (std::size_t i = 0; i < std::max<std::size_t>(threads, 1); ++i) loops_.push_back(std::make_unique<EventLoop>(i));
  for (auto& loop : loops_) threads_.emplace_back([&running = *loop] { running.run(); });
}

LoopPool::~LoopPool() {
  for (auto& loop : loops_) loop->stop();
  for (auto& thread : threads_) thread.join();
}

void LoopPool::run_on(std::size_t index, const Task& task) {
  auto packaged = std::make_shared<std::packaged_task<void()>>(std::cref(task));
  auto done = packaged->get_future();
  loops_[index]->post([packaged] { (*packaged)(); });
  done.get();
}

}  // namespace kvatlas::http
