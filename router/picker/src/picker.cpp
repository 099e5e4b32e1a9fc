#include "picker/picker.hpp"

#include <grpc/support/log.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "base/log.hpp"
#include "base/request_error.hpp"
#include "credentials.hpp"
#include "health_service.hpp"
#include "pick.hpp"

namespace kvatlas {
namespace {

using namespace picker;

void log_for_grpc(gpr_log_func_args* line) {
  line->severity == GPR_LOG_SEVERITY_ERROR ? log::warn("gRPC: {}", line->message)
                                           : log::debug("gRPC: {}", line->message);
}

void tune(grpc::ServerBuilder& builder, const http::ServerLimits& limits) {
  // A second router on the same port is a mistake, and not a way to share it.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // The requests of a gateway whose machine has vanished end within a minute.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 30'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 20'000);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // By default gRPC cuts off a client that pings more than once in five minutes, with all its streams.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
  // Each health check in flight takes a thread.
  constexpr int max_health_checks = 64;
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(max_health_checks));
  // A message may hold a whole body. Beside that there must be room for a subset of every worker.
  constexpr std::size_t room_for_metadata = std::size_t{8} << 20;
  constexpr std::size_t largest_message = std::size_t{1} << 30;
  builder.SetMaxReceiveMessageSize(
      static_cast<int>(std::min(limits.max_body_bytes, largest_message) + room_for_metadata));
}

}  // namespace

class Picker::Impl {
 public:
  Impl(http::LoopGroup& loops, FrontEnd& front, http::BufferBudget& buffers, PickerOptions options)
      : options_(std::move(options)),
        front_(front),
        buffers_(buffers),
        threads_("kvatlas-picker", loops.size(), loops.size()) {
    gpr_set_log_function(log_for_grpc);
    grpc::ServerBuilder builder;
    tune(builder, options_.limits);
    builder.AddListeningPort(options_.listen.text(), credentials_, &port);
    builder.RegisterService(&service_).RegisterService(&health_);
    for (std::size_t i = 0; i < loops.size(); ++i) shards_.emplace_back(loops[i], builder.AddCompletionQueue());
    server_ = builder.BuildAndStart();
    if (!server_) throw std::runtime_error(fmt::format("cannot listen on {} for the picker", options_.listen.text()));

    for (Shard& shard : shards_) {
      threads_.post_or_throw([&shard] { GatewayStream::run_queue(*shard.queue); });
      shard.loop.call([&] { shard.tasks.spawn(accept_until_stopped(shard)); });
    }
  }

  ~Impl() {
    drain(Duration::zero());
    for (Shard& shard : shards_) shard.loop.call(shard.tasks.join());
    for (Shard& shard : shards_) shard.queue->Shutdown();
    threads_.close();
  }

  bool drain(Duration timeout) {
    const Time deadline = Clock::now() + timeout;
    server_->Shutdown(std::chrono::system_clock::now() + timeout);
    return Clock::now() < deadline;
  }

  int port = 0;

 private:
  /// A loop, and the completion queue of its streams.
  struct Shard {
    http::EventLoop& loop;
    std::unique_ptr<grpc::ServerCompletionQueue> queue;
    http::TaskGroup tasks{loop};
  };

  http::Task<> accept_until_stopped(Shard& shard) {
    while (true) {
      auto stream = std::make_unique<GatewayStream>(shard.loop);
      const bool has_call = co_await stream->accept(service_, *shard.queue);
      if (!has_call) co_return;
      shard.tasks.spawn(serve(std::move(stream)));
    }
  }

  http::Task<> serve(std::unique_ptr<GatewayStream> stream) {
    const bool has_room = ++streams_ <= options_.limits.max_connections;
    // After OK, a gateway would go on without the picker, and might let the client's own header choose the worker.
    grpc::Status status(grpc::ABORTED, "the stream ended before its request did, or held a malformed message");
    try {
      const bool answered = co_await answer(*stream, has_room);
      if (answered) status = grpc::Status::OK;
    } catch (const std::exception& error) {
      log::error("a request to the picker failed: {}", error.what());
      status = {grpc::INTERNAL, error.what()};
    }
    co_await stream->finish(status);
    --streams_;
  }

  http::Task<bool> answer(GatewayStream& stream, bool has_room) {
    GatewayExchange exchange(stream, options_.limits, buffers_);
    try {
      bool is_open = co_await exchange.read_head();
      if (is_open && !has_room) {
        throw RequestError(503, fmt::format("the picker has reached its limit of {} requests (--max-connections)",
                                            options_.limits.max_connections));
      }
      if (is_open) is_open = co_await exchange.read_body();
      if (!is_open) co_return false;
    } catch (const RequestError& error) {
      exchange.reply_refusal(error.status(), error.what());
      front_.counters.count_reply(error.status());
      co_return true;
    }
    Pick pick(front_, exchange, options_.scores_are_secret);
    co_return co_await pick.run();
  }

  const PickerOptions options_;
  FrontEnd& front_;
  http::BufferBudget& buffers_;
  std::atomic<std::size_t> streams_ = 0;
  const std::shared_ptr<grpc::ServerCredentials> credentials_ = make_credentials(options_.tls);
  wire::ExternalProcessor::AsyncService service_;
  HealthService health_{options_.is_ready};
  std::deque<Shard> shards_;
  std::unique_ptr<grpc::Server> server_;
  Executor threads_;
};

Picker::Picker(http::LoopGroup& loops, FrontEnd& front, http::BufferBudget& buffers, PickerOptions options)
    : impl_(std::make_unique<Impl>(loops, front, buffers, std::move(options))) {}

Picker::~Picker() = default;

std::uint16_t Picker::port() const { return static_cast<std::uint16_t>(impl_->port); }

bool Picker::drain(Duration timeout) { return impl_->drain(timeout); }

}  // namespace kvatlas
