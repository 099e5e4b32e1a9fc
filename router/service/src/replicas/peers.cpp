#include "peers.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.hpp"
#include "net/client.hpp"
#include "service/workers/worker_spec.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_peers = 64;
// Live batches wait only 5 seconds for a checkpoint, so a dead sibling must not hold up every source in turn.
constexpr Duration connect_timeout = 1s;
constexpr Duration reply_timeout = 3s;
constexpr Duration ask_all_timeout = 2s;
constexpr Duration avoid_failed_for = 5s;

http::ClientOptions with_short_wait(http::ClientOptions options) {
  options.connect_timeout = connect_timeout;
  return options;
}

http::Task<> fetch_into(http::Reply& reply, http::Client& client, Url url, const http::ClientRequest& request) {
  reply = co_await client.fetch(url, request, ask_all_timeout);
}

}  // namespace

Peers::Peers(ZmqFeed& feed, const std::vector<std::string>& urls, Secret token, http::ClientOptions client)
    : feed_(feed), token_(std::move(token)), client_options_(client), client_(with_short_wait(std::move(client))) {
  for (const std::string& url : urls) add(url);
}

Peers::~Peers() { stopping_ = true; }

void Peers::add(const std::string& url) {
  Url::parse(url);
  const std::lock_guard lock(mutex_);
  if (std::ranges::count(urls_, url) > 0) return;
  if (urls_.size() == max_peers) throw std::invalid_argument(fmt::format("there are {} peers already", max_peers));
  urls_.push_back(url);
}

bool Peers::remove(const std::string& url) {
  const std::lock_guard lock(mutex_);
  return std::erase(urls_, url) > 0;
}

std::vector<std::string> Peers::urls() const {
  const std::lock_guard lock(mutex_);
  return urls_;
}

std::optional<http::Reply> Peers::ask(const std::string& url, http::ClientRequest request) {
  if (stopping_) return std::nullopt;
  if (!token_.empty()) request.headers.push_back({"Authorization", token_.bearer()});
  try {
    http::Reply reply = client_.fetch(Url::parse(url), request, reply_timeout);
    if (reply.status == 200 || reply.status == 404) return reply;
    log::warn("peer {} answered {}: {:.200}", url, reply.status, reply.body);
  } catch (const std::runtime_error& error) {
    log::warn("a peer does not answer: {}", error.what());
  }
  failed_at_[url] = Clock::now();
  return std::nullopt;
}

bool Peers::restore_from(const std::string& url, const SourceKey& key) {
  const Time now = Clock::now();
  std::erase_if(failed_at_, [&](const auto& entry) { return now - entry.second > avoid_failed_for; });
  if (failed_at_.contains(url)) return false;
  const std::string target = fmt::format("/checkpoint?model_name={}&routing_group={}&instance_id={}&dp_rank={}",
                                         http::percent_encode(key.model), http::percent_encode(key.routing_group),
                                         http::percent_encode(key.worker), key.dp_rank);
  const auto reply = ask(url, {.target = target});
  if (!reply || reply->status != 200) return false;
  try {
    if (!feed_.restore(key, reply->body)) return false;
  } catch (const std::runtime_error& error) {
    log::warn("cannot start {} from peer {}: {}", describe(key), url, error.what());
    return false;
  }
  log::info("started {} from peer {}", describe(key), url);
  return true;
}

void Peers::start_from_sibling(const SourceKey& key) {
  ++starting_;
  const bool queued = thread_.post([this, key] {
    const auto restore = [&](const std::string& url) { return restore_from(url, key); };
    if (std::ranges::none_of(urls(), restore)) feed_.restore(key, {});
    --starting_;
  });
  // The feed gives up waiting for a checkpoint by itself.
  if (!queued) --starting_;
}

std::map<std::string, http::Reply> Peers::ask_all(http::ClientRequest request) const {
  std::map<std::string, http::Reply> replies;
  for (const std::string& url : urls()) replies[url];
  if (replies.empty()) return replies;
  if (!token_.empty()) request.headers.push_back({"Authorization", token_.bearer()});
  http::EventLoop loop;
  http::Client client(loop, client_options_);
  http::TaskGroup calls(loop);
  for (auto& [url, reply] : replies) calls.spawn(fetch_into(reply, client, Url::parse(url), request));
  loop.run(calls.join());
  return replies;
}

}  // namespace kvatlas
