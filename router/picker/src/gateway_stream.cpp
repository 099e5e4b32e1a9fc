#include "gateway_stream.hpp"

// ThreadSanitizer cannot see that a new stream reaches the queue's thread through gRPC's own locks.
#if defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#define KVATLAS_HAND_OVER(queue) __tsan_release(queue)
#define KVATLAS_TAKE_OVER(queue) __tsan_acquire(queue)
#else
#define KVATLAS_HAND_OVER(queue)
#define KVATLAS_TAKE_OVER(queue)
#endif

namespace kvatlas::picker {

void GatewayStream::run_queue(grpc::CompletionQueue& queue) {
  void* completed = nullptr;
  for (bool ok = false; queue.Next(&completed, &ok);) {
    KVATLAS_TAKE_OVER(&queue);
    const Tag tag = *static_cast<const Tag*>(completed);
    (tag.stream->*tag.on_completion)(ok);
  }
}

http::Task<bool> GatewayStream::accept(wire::ExternalProcessor::AsyncService& service,
                                       grpc::ServerCompletionQueue& queue) {
  const std::function start = [&] {
    context_.AsyncNotifyWhenDone(&over_tag_);
    KVATLAS_HAND_OVER(&queue);
    service.RequestProcess(&context_, &call_, &queue, &queue, &edge_tag_);
    return true;
  };
  co_await take_turn(start);
  co_return !is_broken_;
}

http::Task<bool> GatewayStream::read(Take take) {
  take_ = std::move(take);
  co_await flush();
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  co_return std::exchange(take_, nullptr) == nullptr;
}

http::Task<bool> GatewayStream::flush() {
  const std::function start = [this] { return start_next(); };
  co_await take_turn(start);
  co_return !is_broken_;
}

http::Task<> GatewayStream::finish(grpc::Status status) {
  co_await flush();
  const std::function start = [&] {
    call_.Finish(status, &edge_tag_);
    return true;
  };
  co_await take_turn(start);
  co_await is_over_.wait();
}

http::Task<> GatewayStream::take_turn(const std::function<bool()>& start) {
  if (const std::lock_guard lock(mutex_); !start()) co_return;
  co_await turn_ended_.wait();
}

bool GatewayStream::start_next() {
  if (is_broken_) return false;
  if (!output_.empty()) {
    call_.Write(output_.front(), &write_tag_);
    return true;
  }
  if (!take_ || input_has_ended_) return false;
  call_.Read(&input_, &read_tag_);
  return true;
}

void GatewayStream::on_started_or_finished(bool ok) {
  std::unique_lock lock(mutex_);
  is_broken_ |= !ok;
  go_on(std::move(lock));
}

void GatewayStream::on_written(bool ok) {
  std::unique_lock lock(mutex_);
  is_broken_ = !ok;
  output_.pop_front();
  go_on(std::move(lock));
}

void GatewayStream::on_read(bool ok) {
  std::unique_lock lock(mutex_);
  input_has_ended_ = !ok;
  try {
    if (ok && !take_(input_)) take_ = nullptr;
  } catch (const std::exception&) {
    failure_ = std::current_exception();
    take_ = nullptr;
  }
  // Thousands of streams may be open, so none keeps the memory of its largest message.
  input_ = {};
  go_on(std::move(lock));
}

void GatewayStream::on_over(bool) {
  loop_.post([this] {
    over_.request_stop();
    is_over_.notify();
  });
}

// Once the loop has been told, it may destroy the stream.
void GatewayStream::go_on(std::unique_lock<std::mutex> lock) {
  if (start_next()) return;
  lock.unlock();
  loop_.post([this] { turn_ended_.notify(); });
}

}  // namespace kvatlas::picker
