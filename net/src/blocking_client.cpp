#include "net/blocking_client.hpp"

#include <fmt/core.h>

#include "net/client.hpp"

namespace kvatlas::http {

struct BlockingClient::Impl {
  explicit Impl(ClientOptions options) : client(loop, std::move(options)) {}

  Task<> fetch(const Url& url, const ClientRequest& request, Duration timeout, Reply& reply) {
    reply = co_await client.fetch(url, request, timeout);
  }

  EventLoop loop;
  Client client;
};

BlockingClient::BlockingClient(ClientOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}

BlockingClient::~BlockingClient() = default;

Reply BlockingClient::fetch(const Url& url, const ClientRequest& request, Duration timeout) {
  Reply reply;
  impl_->loop.run(impl_->fetch(url, request, timeout, reply));
  if (reply.status != 0) return reply;
  throw std::runtime_error(fmt::format("{}{}{}: {}", url.origin, url.path, request.target, reply.failure));
}

}  // namespace kvatlas::http
