#include "link.hpp"

#include "base/log.hpp"
#include "base/periodic_task.hpp"
#include "base/random.hpp"
#include "messages.hpp"
#include "transport/zmq/zmq_endpoint.hpp"

#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>
#include <zmq.hpp>

namespace kvatlas::blockmgr {
namespace {

/// Enough for the list of some 40 million blocks on disk.
constexpr std::int64_t max_message_bytes = std::int64_t{1} << 30;
constexpr int max_queued_messages = 1 << 16;
constexpr int messages_per_turn = 256;

}  // namespace

class Link::Impl {
 public:
  Impl(Role role, const std::string& address)
      : routes_(role == Role::leader),
        socket_(context_, routes_ ? zmq::socket_type::router : zmq::socket_type::dealer) {
    socket_.set(zmq::sockopt::linger, 0);
    socket_.set(zmq::sockopt::maxmsgsize, max_message_bytes);
    socket_.set(zmq::sockopt::sndhwm, max_queued_messages);
    socket_.set(zmq::sockopt::ipv6, address.find('[') != std::string::npos);
    if (routes_) {
      socket_.set(zmq::sockopt::router_handover, true);
      socket_.bind(address);
    } else {
      // The name outlasts a broken connection but not the process, whose host tier goes with it.
      socket_.set(zmq::sockopt::routing_id, fmt::format("{:016x}", random_word()));
      socket_.set(zmq::sockopt::immediate, true);
      socket_.connect(address);
    }
    wake_ = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_ < 0) throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
  }

  ~Impl() {
    stop();
    close(wake_);
  }

  void start(Handlers handlers) {
    // The step returns only on a failure, after which the loop rests for the interval.
    loop_.emplace("kvatlas-group", std::chrono::seconds(1), [this, handlers = std::move(handlers)] {
      while (!stopping_) {
        try {
          turn(handlers);
        } catch (const zmq::error_t& error) {
          if (error.num() == EINTR) continue;
          log::error("the link between the leader and its workers failed: {}", error.what());
          return;
        }
      }
    });
  }

  void stop() {
    stopping_ = true;
    eventfd_write(wake_, 1);
    loop_.reset();
  }

  void send(std::string peer, std::string message) {
    const std::scoped_lock lock(mutex_);
    outbox_.emplace_back(std::move(peer), std::move(message));
    if (outbox_.size() == 1) eventfd_write(wake_, 1);
  }

 private:
  void turn(const Handlers& handlers) {
    const auto now = Clock::now();
    if (now >= next_tick_) {
      next_tick_ = now + status_interval;
      handlers.tick();
    }
    std::array<zmq::pollitem_t, 2> items{{{socket_.handle(), 0, ZMQ_POLLIN, 0}, {nullptr, wake_, ZMQ_POLLIN, 0}}};
    zmq::poll(items.data(), items.size(), std::chrono::ceil<std::chrono::milliseconds>(next_tick_ - now));
    for (int i = 0; i < messages_per_turn && receive(handlers); ++i) {
    }
    eventfd_t ignored = 0;
    eventfd_read(wake_, &ignored);
    std::unique_lock lock(mutex_);
    const auto messages = std::exchange(outbox_, {});
    lock.unlock();
    for (const auto& [peer, message] : messages) {
      if (routes_) socket_.send(zmq::buffer(peer), zmq::send_flags::sndmore | zmq::send_flags::dontwait);
      socket_.send(zmq::buffer(message), zmq::send_flags::dontwait);
    }
  }

  bool receive(const Handlers& handlers) {
    zmq::message_t frame;
    if (!socket_.recv(frame, zmq::recv_flags::dontwait)) return false;
    const std::string peer = routes_ ? frame.to_string() : "";
    while (frame.more() && socket_.recv(frame)) {
    }
    handlers.message(peer, frame.to_string_view());
    return true;
  }

  bool routes_;
  zmq::context_t context_;
  zmq::socket_t socket_;
  int wake_ = -1;
  std::mutex mutex_;
  std::vector<std::pair<std::string, std::string>> outbox_;
  Time next_tick_;
  std::atomic<bool> stopping_ = false;
  std::optional<PeriodicTask> loop_;
};

Link::Link(Role role, const std::string& address) {
  check_zmq_endpoint(address, role == Role::leader);
  try {
    impl_ = std::make_unique<Impl>(role, address);
  } catch (const zmq::error_t& error) {
    throw std::runtime_error(
        fmt::format("cannot use {} as the leader's address: {}; each group needs its own", address, error.what()));
  }
}

Link::~Link() = default;
void Link::start(Handlers handlers) { impl_->start(std::move(handlers)); }
void Link::stop() { impl_->stop(); }
void Link::send(std::string peer, std::string message) { impl_->send(std::move(peer), std::move(message)); }

}  // namespace kvatlas::blockmgr
