// One TCP connection to one NATS server, from its handshake to its end. The only code that calls libnats.
// Its methods may block for a second or two, and are for one thread.
#pragma once

#include <mutex>
#include <vector>

#include "transport/nats_connection.hpp"

struct __natsConnection;
struct __natsSubscription;

namespace kvatlas {

/// A subscription outlives the links that carry it. Its handler runs under its mutex, and is set to null to end it.
struct NatsSubscription {
  std::string subject;
  std::mutex mutex;
  NatsConnection::Handler handler;
};

/// The "host" or "host:port" of a URL.
std::string_view address_of(std::string_view url);

/// The URLs of a comma-separated list. Throws std::invalid_argument if one is malformed.
std::vector<std::string> split_nats_urls(std::string_view urls);

/// Throws std::invalid_argument if a file that the options name cannot be used, or the options contradict each other.
void check_nats_options(const NatsOptions& options);

class NatsLink {
 public:
  /// `url` is one of the options' own, or that of a server which the cluster has announced. Throws std::runtime_error
  /// with the reason if it cannot connect.
  NatsLink(const NatsOptions& options, const std::string& url, const std::string& name);
  ~NatsLink();
  NatsLink(const NatsLink&) = delete;
  NatsLink& operator=(const NatsLink&) = delete;

  /// False for good once the server has gone or stopped reading.
  bool alive() const;
  void subscribe(const std::shared_ptr<NatsSubscription>& subscription);
  bool publish(const std::string& subject, const std::string& data, const std::string& reply);
  bool flush();

  std::size_t max_payload() const;
  /// What the server last refused, such as a subject that the permissions forbid.
  std::string refusal() const;
  /// The cluster's other servers, as "host:port".
  std::vector<std::string> other_servers() const;

 private:
  __natsConnection* connection_ = nullptr;
  std::vector<__natsSubscription*> subscriptions_;
  bool broken_ = false;
};

}  // namespace kvatlas
