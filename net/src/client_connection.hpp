// A client's connections: resolving, connecting, TLS, bytes in and out, and the pool of idle ones. Nothing here knows
// about HTTP.
#pragma once

#include <unordered_map>

#include "asio.hpp"
#include "net/client.hpp"
#include "net/tls.hpp"

namespace kvatlas::http {

/// A name that is being resolved, or was a moment ago. All who connect to that name share it.
struct NameLookup {
  /// It never rings: cancelling it wakes those who wait.
  Alarm changed;
  std::optional<Time> finished;
  std::vector<asio::ip::address> addresses;
  ErrorCode error;
};

class ClientConnection {
 public:
  class Reader {
   public:
    /// The bytes last only during the call. An orderly close is asio::error::eof.
    virtual void on_read(ErrorCode error, std::span<char> bytes) = 0;

   protected:
    ~Reader() = default;
  };

  explicit ClientConnection(ConnectionPool& pool);
  ~ClientConnection();

  /// Returns why it failed, or nothing. Throws CallFailed if the fault is this process's own.
  Task<std::string> connect(const Url& url);
  /// Ends whatever is being waited for.
  void close();

  /// Sends both parts while the caller reads, since a server may answer without taking the whole request. They must
  /// last until stop_writing() has returned.
  void start_writing(std::string_view head, std::string_view body);
  /// Returns whether all of it had been written.
  Task<bool> stop_writing();
  /// Calls `reader` later with what has arrived: up to 1 KiB, or with `in_bulk` up to 32 KiB.
  void start_reading(Reader& reader, bool in_bulk);

  /// The server's numeric address, once it is connected.
  const asio::ip::address& address() const { return address_; }
  /// For an idle connection: whether the server has neither closed it nor sent anything.
  bool is_quiet();
  /// After an orderly close: whether the server closed before all that was written had reached it.
  bool closed_before_delivery();

  Time idle_since;

 private:
  struct Tls;
  Task<std::string> connect_socket(const HostPort& address);
  Task<std::string> shake_hands(const std::string& host);

  ConnectionPool& pool_;
  Socket socket_;
  asio::ip::address address_;
  std::unique_ptr<Tls> tls_;
  std::shared_ptr<NameLookup> lookup_;
  bool closed_ = false;
  /// Small, because thousands of streams may each wait for one token.
  std::array<char, 1024> buffer_;

  enum class Writing { done, under_way, stopping, failed };
  Writing writing_ = Writing::done;
  Event writing_ended_;
};

/// What the connections of one client share.
class ConnectionPool {
 public:
  /// Throws std::invalid_argument if the TLS files cannot be used.
  ConnectionPool(EventLoop& event_loop, ClientOptions client_options);
  ~ConnectionPool();

  /// The newest idle connection to the origin, so that a surplus times out. Null if there is none.
  std::unique_ptr<ClientConnection> take(const std::string& origin);
  void keep(const std::string& origin, std::unique_ptr<ClientConnection> connection);

  std::shared_ptr<NameLookup> look_up(const std::string& host);
  /// It follows the files, unless they cannot be used.
  const TlsMaterial& tls();

  EventLoop& loop;
  const ClientOptions options;

 private:
  void close_stale();

  void read_tls_files();

  std::shared_ptr<const TlsMaterial> tls_;
  Time tls_read_;
  asio::ip::basic_resolver<tcp, LoopExecutor> resolver_{loop.context()};
  std::unordered_map<std::string, std::shared_ptr<NameLookup>> lookups_;
  std::unordered_map<std::string, std::vector<std::unique_ptr<ClientConnection>>> idle_;
  Timer sweep_timer_{loop};
};

}  // namespace kvatlas::http
