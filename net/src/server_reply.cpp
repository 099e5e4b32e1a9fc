// The reply of a ServerConnection.

#include <charconv>

#include "server_connection.hpp"

namespace kvatlas::http {

void Exchange::reply(int status, std::string_view content_type, std::string_view body, Headers headers) {
  begin(status, content_type, headers, body.size());
  end(body);
}

void Exchange::reply_error(int status, std::string_view message, Headers headers) {
  reply(status, json_type, error_body(request().path, status, message), headers);
}

void Exchange::reply_refusal(int status, std::string_view message, std::vector<Header> headers) {
  if (status == 429 || status == 503) headers.push_back({"retry-after", "1"});
  reply_error(status, message, headers);
}

void ServerConnection::begin(int status, std::string_view content_type, Headers headers,
                             std::optional<std::uint64_t> content_length) {
  if (turn_.status != 0 || turn_.hang_up.stop_requested()) return;
  turn_.status = status;
  turn_.keep_alive = turn_.head.keep_alive && !turn_.unread && !shard_.draining && !giving_way_;
  std::string& head = turn_.reply_head;
  head.reserve(256);
  head.append("HTTP/1.1 ").append(std::to_string(status)).append(" ").append(reason_phrase(status)).append("\r\n");
  if (!content_type.empty()) append_header(head, "content-type", content_type);
  for (const Header& header : headers) append_header(head, header.name, header.value);
  if (status == 204 || status == 304) {
    turn_.omit_body = true;
  } else if (content_length) {
    append_header(head, "content-length", std::to_string(*content_length));
  } else if (turn_.head.http_1_1) {
    turn_.chunked_reply = true;
    head += "transfer-encoding: chunked\r\n";
  } else {
    turn_.keep_alive = false;
  }
  if (!turn_.keep_alive) {
    head += "connection: close\r\n";
  } else if (!turn_.head.http_1_1) {
    head += "connection: keep-alive\r\n";
  }
  head += "\r\n";
}

void ServerConnection::end(std::string_view last_data) {
  send_body(last_data, true);
  turn_.ended = turn_.status != 0;
}

bool ServerConnection::send_body(std::string_view data, bool last) {
  if (turn_.ended || turn_.status == 0) return false;
  if (turn_.omit_body) data = {};
  char size_line[20];
  char* size_end = size_line;
  std::string_view tail;
  if (turn_.chunked_reply && !turn_.omit_body) {
    if (data.empty()) {
      tail = last ? "0\r\n\r\n" : "";
    } else {
      size_end = std::copy_n("\r\n", 2, std::to_chars(size_line, size_line + 16, data.size(), 16).ptr);
      tail = last ? "\r\n0\r\n\r\n" : "\r\n";
    }
  }
  const bool taken = send({turn_.reply_head, {size_line, size_end}, data, tail});
  if (!turn_.reply_head.empty()) std::string().swap(turn_.reply_head);
  return taken;
}

}  // namespace kvatlas::http
