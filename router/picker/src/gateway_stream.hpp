// One ext_proc call, as something that a coroutine can wait on.
//
// gRPC completes each operation on the thread of a completion queue, while the coroutine lives on an event loop. The
// two take turns: the queue's thread works on the stream only while the coroutine waits in one of the calls below. A
// streamed token is therefore answered on the queue's thread, and wakes no other.
#pragma once

#include <deque>
#include <mutex>

#include "ext_proc.grpc.pb.h"
#include "messages.hpp"
#include "net/event_loop.hpp"

namespace kvatlas::picker {

class GatewayStream {
 public:
  explicit GatewayStream(http::EventLoop& loop) : loop_(loop) {}

  /// Completes the operations of the streams on this queue, until it is shut down.
  static void run_queue(grpc::CompletionQueue& queue);

  /// Waits for a gateway's next call. False if the server is stopping. After true, finish() must follow.
  http::Task<bool> accept(wire::ExternalProcessor::AsyncService& service, grpc::ServerCompletionQueue& queue);

  /// Runs on the queue's thread. It may call write(), and returns whether it wants another message.
  using Take = std::function<bool(wire::ProcessingRequest&)>;
  /// Hands messages to `take` until it declines or throws. False if the gateway has ended the stream first. Each is
  /// read only when all that was written has left, so a gateway that falls behind holds up its worker, and fills no
  /// memory.
  http::Task<bool> read(Take take);
  /// The message leaves during the next wait.
  void write(wire::ProcessingResponse message) { output_.push_back(std::move(message)); }
  /// False if the call has been cancelled.
  http::Task<bool> flush();
  /// Sends what is left, and waits until gRPC has let go of the stream.
  http::Task<> finish(grpc::Status status);

  http::EventLoop& loop() const { return loop_; }
  /// A stop is requested when the call is cancelled. A gateway that has only stopped sending may still want its answer.
  std::stop_token cancelled() const { return over_.get_token(); }

 private:
  /// What gRPC hands back with a completion.
  struct Tag {
    GatewayStream* stream;
    void (GatewayStream::*on_completion)(bool ok);
  };

  /// Starts an operation, and waits until the queue's thread has none to follow it with.
  http::Task<> take_turn(const std::function<bool()>& start);
  /// Returns false if there is nothing to write or to read.
  bool start_next();
  void on_started_or_finished(bool ok);
  void on_written(bool ok);
  void on_read(bool ok);
  void on_over(bool ok);
  void go_on(std::unique_lock<std::mutex> lock);

  http::EventLoop& loop_;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<wire::ProcessingResponse, wire::ProcessingRequest> call_{&context_};
  Tag edge_tag_{this, &GatewayStream::on_started_or_finished};
  Tag write_tag_{this, &GatewayStream::on_written};
  Tag read_tag_{this, &GatewayStream::on_read};
  Tag over_tag_{this, &GatewayStream::on_over};

  /// An operation may complete before the call that started it has returned.
  std::mutex mutex_;
  wire::ProcessingRequest input_;
  std::deque<wire::ProcessingResponse> output_;
  Take take_;
  std::exception_ptr failure_;
  bool is_broken_ = false;
  bool input_has_ended_ = false;

  // These belong to the loop.
  http::Event turn_ended_{loop_};
  http::Event is_over_{loop_};
  std::stop_source over_;
};

}  // namespace kvatlas::picker
