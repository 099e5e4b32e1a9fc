// A request's storage, and the framing of its reply.
#pragma once

#include "server_connection.hpp"

#include <cstdlib>

namespace kvatlas::http {

class ServerExchange final : public Exchange {
 public:
  explicit ServerExchange(ServerConnection& connection);
  ~ServerExchange() override { release_body(); }

  const Request& request() const override { return request_; }
  EventLoop& loop() const override { return loop_; }
  bool open() const override { return connection_ != nullptr && connection_->watch_.fd() >= 0; }
  int status() const override { return status_; }
  void begin(int status, std::string_view content_type, Headers headers,
             std::optional<std::uint64_t> content_length) override;
  bool write(std::string_view data) override { return send(data, false); }
  void end(std::string_view last_data) override;
  void abort() override;
  void on_writable(Task task) override;
  void on_hang_up(Task task) override;
  void release_body() override;

 private:
  friend ServerConnection;

  Head read_head(std::string_view text, Parser& parser);
  void reserve_body(std::size_t capacity);
  std::span<char> body_space() { return {body_.get() + body_size_, body_capacity_ - body_size_}; }
  void seal_body();
  bool send(std::string_view data, bool last);
  void detach();
  void notify_hang_up();

  struct Free {
    void operator()(char* bytes) const { std::free(bytes); }
  };

  /// Null once the reply has ended or the connection is gone.
  ServerConnection* connection_;
  EventLoop& loop_;
  std::shared_ptr<ServerCounters> counters_;

  Request request_;
  std::string request_head_;
  std::unique_ptr<char, Free> body_;
  std::size_t body_size_ = 0;
  std::size_t body_capacity_ = 0;
  bool chunked_request_ = false;
  bool http_1_1_ = true;

  int status_ = 0;
  /// Until it leaves.
  std::string reply_head_;
  bool chunked_reply_ = false;
  bool omit_body_ = false;
  Task on_writable_;
  Task on_hang_up_;
};

}  // namespace kvatlas::http
