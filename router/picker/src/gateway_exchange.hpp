// A request that a gateway is showing the picker, in the form in which the other front ends get theirs. A reply to it
// is an "immediate response": the gateway gives that to its client, and asks no worker.
#pragma once

#include "gateway_stream.hpp"
#include "net/server.hpp"

namespace kvatlas::picker {

class GatewayExchange final : public http::Exchange {
 public:
  GatewayExchange(GatewayStream& the_stream, const http::ServerLimits& limits, http::BufferBudget& buffers)
      : stream(the_stream), limits_(limits), memory_(buffers) {}

  /// Each returns false if the gateway ends the stream first. They throw RequestError if the request is over a limit,
  /// or if the gateway is not set up for a picker.
  http::Task<bool> read_head();
  http::Task<bool> read_body();
  /// Has the gateway send the request on, with this answer to its headers and this body. Stops early if it has gone.
  http::Task<> send_on(wire::ProcessingResponse head, std::string_view body);
  /// The reply is a worker's, and has this status.
  void note_status(int status) { status_ = status; }

  /// Null if the gateway allows every endpoint.
  const NameSet* subset() const { return subset_ ? &*subset_ : nullptr; }

  const http::Request& request() const override { return request_; }
  http::EventLoop& loop() const override { return stream.loop(); }
  int status() const override { return status_; }
  std::stop_token hang_up() override { return stream.cancelled(); }
  void begin(int status, std::string_view content_type, http::Headers headers,
             std::optional<std::uint64_t> content_length) override;
  bool write(std::string_view data) override;
  http::Task<bool> flush() override { return stream.flush(); }
  void end(std::string_view last_data) override;
  void count_memory(std::size_t bytes) override { memory_.add_needed(bytes); }
  void release_body() override;

  GatewayStream& stream;

 private:
  /// The part with which the request has ended.
  enum class Ending { none, headers, body, trailers };

  void take_head(wire::ProcessingRequest& message);
  void take_piece(wire::ProcessingRequest& message);

  const http::ServerLimits& limits_;
  http::BufferBudget::Share memory_;
  wire::HttpHeaders head_;
  std::string body_;
  Ending ending_ = Ending::none;
  http::Request request_;
  std::optional<NameSet> subset_;
  int status_ = 0;
  wire::ProcessingResponse reply_;
};

}  // namespace kvatlas::picker
