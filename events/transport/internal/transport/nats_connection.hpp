// A NATS connection that never blocks a publish, and reconnects for as long as it exists.
//
// libnats blocks a publish for as long as the broker is paused, so messages go through a bounded queue to a thread of
// this class. Every method is thread-safe.
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

namespace kvatlas {

/// Valid only during the handler's call.
struct NatsMessage {
  std::string_view subject;
  std::string_view reply;
  std::string_view data;
};

class NatsConnection {
 public:
  using Handler = std::function<void(const NatsMessage&)>;

  struct Stats {
    std::uint64_t sent = 0;
    /// Refused because the queue was full or the broker was away.
    std::uint64_t dropped = 0;
    /// Rises by one at each connection and reconnection.
    std::uint64_t connections = 0;
  };

  /// Connects in the background. `name` identifies the client to the broker and in the log.
  /// Throws std::invalid_argument for a malformed URL or an unreadable TLS or credentials file.
  NatsConnection(const NatsOptions& options, std::string_view name, std::size_t max_queue_bytes = 32U << 20);
  /// Returns once no handler runs any more. Unsent messages are lost: call flush() first.
  ~NatsConnection();

  /// The subscription is renewed on every reconnection. Each subscription has its own thread, and up to 64 MiB of
  /// messages may wait for it; further ones are dropped. An exception from the handler is logged.
  /// Throws std::invalid_argument for a malformed subject.
  void subscribe(const std::string& subject, Handler handler);

  /// False if the message was dropped.
  bool publish(std::string subject, std::string data, std::string reply = {});

  /// Waits until the broker has every earlier message and subscription. False if it had not within the time.
  /// `while_waiting` is called ten times a second, and may throw.
  bool flush(std::chrono::milliseconds timeout, const std::function<void()>& while_waiting = nullptr);

  bool connected() const;
  /// Why the last attempt to connect failed, or what the broker last refused; empty if all is well.
  std::string last_error() const;
  /// The broker's limit on a message, or 1 MiB before the first connection.
  std::size_t max_payload() const;
  Stats stats() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// The URLs without user names, passwords and tokens, fit for a log.
std::string without_secrets(std::string_view urls);

}  // namespace kvatlas
