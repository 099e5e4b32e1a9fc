#include "gateway_exchange.hpp"

#include <fmt/core.h>

#include <charconv>

#include "base/request_error.hpp"

namespace kvatlas::picker {
namespace {

/// Envoy recommends pieces of under 64 KiB.
constexpr std::size_t max_piece_bytes = 62'000;
/// So many copies of a body's pieces wait to be sent at a time.
constexpr std::size_t pieces_in_flight = 16;

RequestError misconfigured(std::string_view remedy) {
  return {500, fmt::format("the gateway is not set up for an endpoint picker: {}", remedy)};
}

}  // namespace

http::Task<bool> GatewayExchange::read_head() {
  return stream.read([this](wire::ProcessingRequest& message) {
    take_head(message);
    return false;
  });
}

void GatewayExchange::take_head(wire::ProcessingRequest& message) {
  if (!message.has_request_headers()) throw misconfigured("set request_header_mode to SEND");
  head_ = std::move(*message.mutable_request_headers());
  std::vector<http::Header> headers = read_headers(head_);
  const std::string_view method = http::find_header(headers, ":method");
  const std::string_view target = http::find_header(headers, ":path");
  request_ = http::Request::from(method, target, std::move(headers));
  subset_ = read_subset(message);
  if (head_.end_of_stream()) ending_ = Ending::headers;

  if (!is_full_duplex(message))
    throw misconfigured("set request_body_mode and response_body_mode to FULL_DUPLEX_STREAMED");
  limits_.check_head(head_.ByteSizeLong());
  const std::string_view length_text = request_.header("content-length");
  std::uint64_t length = 0;
  std::from_chars(length_text.data(), length_text.data() + length_text.size(), length);
  limits_.check_body(length);
  // Pages count as memory only once they are written, so a client cannot take any by announcing a length.
  body_.reserve(length + json_padding);
}

http::Task<bool> GatewayExchange::read_body() {
  const GatewayStream::Take take = [this](wire::ProcessingRequest& message) {
    take_piece(message);
    return ending_ == Ending::none;
  };
  if (ending_ == Ending::none) co_await stream.read(take);
  const std::size_t size = body_.size();
  body_.append(json_padding, '\0');
  request_.body = {body_.data(), size};
  co_return ending_ != Ending::none;
}

void GatewayExchange::take_piece(wire::ProcessingRequest& message) {
  if (message.has_request_trailers()) {
    ending_ = Ending::trailers;
    return;
  }
  // The gateway has given up on the upload, and is answering its client itself.
  if (!message.has_request_body()) throw RequestError(400, "the request is incomplete");
  const std::string& piece = message.request_body().body();
  limits_.check_body(body_.size() + piece.size());
  memory_.add_received(piece.size());
  body_ += piece;
  if (message.request_body().end_of_stream()) ending_ = Ending::body;
}

// In full duplex, the gateway passes on only what it gets back.
http::Task<> GatewayExchange::send_on(wire::ProcessingResponse head, std::string_view body) {
  stream.write(std::move(head));
  for (std::size_t count = 1; ending_ != Ending::headers; ++count) {
    wire::ProcessingResponse message;
    wire::HttpBody& piece = piece_of(*message.mutable_request_body());
    piece.set_body(std::string(body.substr(0, max_piece_bytes)));
    body.remove_prefix(piece.body().size());
    piece.set_end_of_stream(body.empty() && ending_ == Ending::body);
    stream.write(std::move(message));
    if (body.empty()) break;
    if (count % pieces_in_flight != 0) continue;
    const bool is_open = co_await stream.flush();
    if (!is_open) co_return;
  }
  if (ending_ == Ending::trailers) {
    wire::ProcessingResponse message;
    message.mutable_request_trailers();
    stream.write(std::move(message));
  }
}

void GatewayExchange::begin(int status, std::string_view content_type, http::Headers headers,
                            std::optional<std::uint64_t>) {
  status_ = status;
  wire::ImmediateResponse& reply = *reply_.mutable_immediate_response();
  reply.mutable_status()->set_code(status);
  set_header(*reply.mutable_headers(), "content-type", content_type);
  for (const http::Header& header : headers) set_header(*reply.mutable_headers(), header.name, header.value);
}

bool GatewayExchange::write(std::string_view data) {
  reply_.mutable_immediate_response()->mutable_body()->append(data);
  return true;
}

void GatewayExchange::end(std::string_view last_data) {
  write(last_data);
  stream.write(std::move(reply_));
}

void GatewayExchange::release_body() {
  request_.body = http::Request().body;
  std::string().swap(body_);
  memory_.release();
}

}  // namespace kvatlas::picker
