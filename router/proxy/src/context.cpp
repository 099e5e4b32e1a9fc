#include "context.hpp"

#include <fmt/core.h>

#include <random>

namespace kvatlas::proxy {
namespace {

constexpr std::size_t max_reporting_urls = 65536;

}  // namespace

Context::Context(ProxyOptions proxy_options, Dispatcher& the_dispatcher)
    : options(std::move(proxy_options)),
      dispatcher(the_dispatcher),
      tokenizer(options, dispatcher),
      bearer_key_(options.engines.api_key.empty() ? "" : "Bearer " + options.engines.api_key),
      next_request_id_(std::uint64_t{std::random_device()()} << 32) {}

std::string_view Context::routing_group(const http::Request& request, std::string_view fallback) const {
  const std::string_view group = request.header(options.group_header);
  return group.empty() ? fallback : group;
}

std::string_view Context::trusted_salt(const http::Request& request) const {
  return request.header(options.salt_header);
}

std::string_view Context::client_authorization(const http::Request& request) const {
  return options.token.empty() ? request.header("authorization") : std::string_view();
}

std::string_view Context::engine_authorization(const http::Request& request) const {
  // Without a token of its own, a proxy that added the key would open the engines to anyone.
  return options.token.empty() ? request.header("authorization") : std::string_view(bearer_key_);
}

std::string Context::new_request_id() { return fmt::format("{:016x}", next_request_id_++); }

void Context::count_reply(int status) { ++replies[static_cast<std::size_t>(status) % replies.size()]; }

void Context::complete(Usage& usage, const std::string& url) {
  if (!usage.prompt_tokens) return;
  const std::lock_guard lock(mutex_);
  if (usage.cached_tokens) {
    if (reporting_urls_.size() >= max_reporting_urls) reporting_urls_.clear();
    reporting_urls_.insert(url);
  } else if (reporting_urls_.contains(url)) {
    usage.cached_tokens = 0;
  }
}

}  // namespace kvatlas::proxy
