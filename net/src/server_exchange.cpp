#include "server_exchange.hpp"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <utility>

namespace kvatlas::http {
namespace {

constexpr char padding_only[json_padding] = {};
constexpr std::string_view no_body = padding_only;

}  // namespace

std::optional<std::string> Request::parameter(std::string_view name) const {
  for (std::string_view rest = query; !rest.empty();) {
    std::string pair(rest.substr(0, rest.find('&')));
    rest.remove_prefix(std::min(pair.size() + 1, rest.size()));
    std::replace(pair.begin(), pair.end(), '+', ' ');
    const std::size_t equals = pair.find('=');
    if (percent_decode(pair.substr(0, equals)) != name) continue;
    return equals == std::string::npos ? "" : percent_decode(pair.substr(equals + 1));
  }
  return std::nullopt;
}

void Exchange::reply(int status, std::string_view content_type, std::string_view body, Headers headers) {
  begin(status, content_type, headers, body.size());
  end(body);
}

void Exchange::reply_error(int status, std::string_view message, Headers headers) {
  reply(status, json_type, error_body(request().path, status, message), headers);
}

ServerExchange::ServerExchange(ServerConnection& connection)
    : connection_(&connection), loop_(connection.shard_.loop), counters_(connection.shard_.counters) {
  request_.body = no_body;
}

Head ServerExchange::read_head(std::string_view text, Parser& parser) {
  request_head_ = text;
  Head head = parser.parse_head(request_head_);
  omit_body_ = head.method == "HEAD";
  http_1_1_ = head.http_1_1;
  chunked_request_ = head.chunked;
  request_.method = omit_body_ ? "GET" : head.method;
  request_.target = head.target;
  request_.path = head.target.substr(0, head.target.find('?'));
  request_.query = head.target.substr(std::min(request_.path.size() + 1, head.target.size()));
  request_.headers = std::move(head.headers);
  return head;
}

void ServerExchange::reserve_body(std::size_t capacity) {
  // Pages count as memory only once they are written, so a client cannot take any by announcing a length.
  char* old = body_.release();
  char* grown = static_cast<char*>(std::realloc(old, capacity + json_padding));
  body_.reset(grown == nullptr ? old : grown);
  if (grown == nullptr) throw std::bad_alloc();
  body_capacity_ = capacity;
}

void ServerExchange::seal_body() {
  if (!body_) return;
  std::memset(body_.get() + body_size_, 0, json_padding);
  request_.body = {body_.get(), body_size_};
}

void ServerExchange::release_body() {
  if (!body_) return;
  counters_->buffered_bytes.fetch_sub(body_size_, std::memory_order_relaxed);
  body_.reset();
  body_size_ = body_capacity_ = 0;
  request_.body = no_body;
}

void ServerExchange::begin(int status, std::string_view content_type, Headers headers,
                           std::optional<std::uint64_t> content_length) {
  if (!open() || status_ != 0) return;
  status_ = status;
  std::string& head = reply_head_;
  head.reserve(256);
  head.append("HTTP/1.1 ").append(std::to_string(status)).append(" ").append(reason_phrase(status)).append("\r\n");
  if (!content_type.empty()) append_header(head, "content-type", content_type);
  for (const Header& header : headers) append_header(head, header.name, header.value);
  if (status == 204 || status == 304) {
    omit_body_ = true;
  } else if (content_length) {
    append_header(head, "content-length", std::to_string(*content_length));
  } else if (http_1_1_) {
    chunked_reply_ = true;
    head += "transfer-encoding: chunked\r\n";
  } else {
    connection_->keep_alive_ = false;
  }
  connection_->keep_alive_ = connection_->keeps_alive();
  if (!connection_->keep_alive_) {
    head += "connection: close\r\n";
  } else if (!http_1_1_) {
    head += "connection: keep-alive\r\n";
  }
  head += "\r\n";
}

bool ServerExchange::send(std::string_view data, bool last) {
  if (!open()) return false;
  if (omit_body_) data = {};
  char size_line[20];
  char* size_end = size_line;
  std::string_view tail;
  if (chunked_reply_ && !omit_body_) {
    if (data.empty()) {
      tail = last ? "0\r\n\r\n" : "";
    } else {
      size_end = std::copy_n("\r\n", 2, std::to_chars(size_line, size_line + 16, data.size(), 16).ptr);
      tail = last ? "\r\n0\r\n\r\n" : "\r\n";
    }
  }
  const bool taken = connection_->send({reply_head_, {size_line, size_end}, data, tail});
  if (!reply_head_.empty()) std::string().swap(reply_head_);
  return taken;
}

void ServerExchange::end(std::string_view last_data) {
  send(last_data, true);
  if (!open()) return;
  ServerConnection& connection = *connection_;
  detach();
  connection.on_reply_ended();
}

void ServerExchange::abort() {
  if (!open()) return;
  ServerConnection& connection = *connection_;
  detach();
  connection.close();
}

void ServerExchange::on_writable(Task task) {
  if (connection_ != nullptr) on_writable_ = std::move(task);
}

void ServerExchange::on_hang_up(Task task) {
  if (connection_ != nullptr) on_hang_up_ = std::move(task);
}

void ServerExchange::detach() {
  connection_ = nullptr;
  if (!on_writable_ && !on_hang_up_) return;
  // The callbacks may own the caller, so they are dropped once it has returned.
  loop_.post([writable = std::exchange(on_writable_, nullptr), hang_up = std::exchange(on_hang_up_, nullptr)] {});
}

void ServerExchange::notify_hang_up() {
  connection_ = nullptr;
  const Task writable = std::exchange(on_writable_, nullptr);
  if (const Task hang_up = std::exchange(on_hang_up_, nullptr)) hang_up();
}

}  // namespace kvatlas::http
