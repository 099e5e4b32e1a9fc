#include "net/event_loop.hpp"

#include <future>
#include <utility>

#include "asio.hpp"
#include "base/log.hpp"
#include "base/request_error.hpp"

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detail/concurrency_hint.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>

namespace kvatlas::http {
namespace {

void spawn(EventLoop& loop, Task<> task, std::function<void(std::exception_ptr)> done) {
  asio::co_spawn(loop.context().get_executor(), std::move(task), std::move(done));
}

void log_failure(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    log::error("a task on an event loop failed: {}", error.what());
  }
}

/// Runs until the loop is stopped. One failed action must not end every connection of the loop.
void run_until_stopped(asio::io_context& context) {
  const auto keep_running = asio::make_work_guard(context);
  while (!context.stopped()) {
    try {
      context.run();
    } catch (const std::exception&) {
      log_failure(std::current_exception());
    }
  }
}

Task<> as_task(const std::function<void()>& action) {
  action();
  co_return;
}

}  // namespace

// Only one thread touches each socket, so Asio need not lock them.
EventLoop::EventLoop(std::size_t index) : index_(index), context_(BOOST_ASIO_CONCURRENCY_HINT_UNSAFE_IO) {}

void EventLoop::run(Task<> task) {
  std::exception_ptr failure;
  context_.restart();
  spawn(*this, std::move(task), [&](std::exception_ptr error) {
    failure = std::move(error);
    context_.stop();
  });
  run_until_stopped(context_);
  if (failure) std::rethrow_exception(failure);
}

void EventLoop::post(std::function<void()> action) { asio::post(context_, std::move(action)); }

void EventLoop::call(const std::function<void()>& action) { call(as_task(action)); }

void EventLoop::call(Task<> task) {
  const auto outcome = std::make_shared<std::promise<std::exception_ptr>>();
  auto ended = outcome->get_future();
  spawn(*this, std::move(task), [outcome](std::exception_ptr error) { outcome->set_value(std::move(error)); });
  if (const std::exception_ptr failure = ended.get()) std::rethrow_exception(failure);
}

LoopGroup::LoopGroup(std::size_t threads) : threads_("kvatlas-http", threads, threads) {
  for (std::size_t i = 0; i < threads; ++i) {
    if (threads_.post([&loop = loops_.emplace_back(i)] { run_until_stopped(loop.context()); })) continue;
    throw std::runtime_error("cannot start a thread");
  }
}

LoopGroup::~LoopGroup() {
  for (EventLoop& loop : loops_) loop.context().stop();
}

/// An alarm that has rung cannot be cancelled any more, so its handler checks that it is still the latest.
struct Timer::State {
  Alarm alarm;
  std::uint64_t turn = 0;
  /// A timer that was cancelled on its loop may be destroyed on any thread, because that touches only this.
  bool started = false;
};

Timer::Timer(EventLoop& loop) : state_(std::make_shared<State>(Alarm(loop.context()))) {}

void Timer::start(Duration delay, std::function<void()> action) {
  state_->started = true;
  state_->alarm.expires_after(delay);
  state_->alarm.async_wait([state = state_, turn = ++state_->turn, action = std::move(action)](ErrorCode) {
    if (state->turn == turn) action();
  });
}

void Timer::cancel() {
  if (!std::exchange(state_->started, false)) return;
  ++state_->turn;
  state_->alarm.cancel();
}

struct Event::State {
  Alarm alarm;
  bool notified = false;
};

Event::Event(EventLoop& loop) : state_(std::make_unique<State>(Alarm(loop.context()))) {}

Event::~Event() = default;

void Event::notify() {
  state_->notified = true;
  state_->alarm.cancel();
}

Task<bool> Event::wait(std::stop_token stop, Duration timeout) {
  if (!state_->notified && !stop.stop_requested()) {
    const std::stop_callback on_stop(stop, [this] { state_->alarm.cancel(); });
    ErrorCode cancelled;
    state_->alarm.expires_after(timeout);
    co_await state_->alarm.async_wait(into(cancelled));
  }
  co_return std::exchange(state_->notified, false);
}

void TaskGroup::spawn(Task<> task) {
  ++running_;
  http::spawn(loop_, std::move(task), [this](const std::exception_ptr& failure) {
    log_failure(failure);
    if (--running_ == 0) idle_.notify();
  });
}

Task<> TaskGroup::join() {
  while (running_ > 0) co_await idle_.wait();
}

Task<> offload(EventLoop& loop, Executor& executor, std::function<void()> work) {
  Event done(loop);
  std::exception_ptr failure;
  const bool accepted = executor.post([&] {
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    loop.post([&done] { done.notify(); });
  });
  if (!accepted) throw RequestError(503, "too many such requests are waiting; try again");
  co_await done.wait();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kvatlas::http
