// Sibling replicas that are known by URL. They are what replicas without a broker have of each other: a source of
// checkpoints for engines that are read over ZMQ, and a way to share drains.
//
// It is thread-safe, and fetches checkpoints on a thread of its own.
#pragma once

#include "base/executor.hpp"
#include "base/secret.hpp"
#include "feeds/zmq_feed.hpp"
#include "net/blocking_client.hpp"

namespace kvatlas {

class Peers {
 public:
  /// `feed` must outlive it. `token` is sent to the siblings unless it is empty. Throws as add() does.
  Peers(ZmqFeed& feed, const std::vector<std::string>& urls, Secret token, http::ClientOptions client);
  ~Peers();

  /// Throws std::invalid_argument for a bad URL, or beyond 64 peers.
  void add(const std::string& url);
  bool remove(const std::string& url);
  std::vector<std::string> urls() const;

  /// Asks each sibling in turn for this source's checkpoint, and hands the outcome to the feed.
  void start_from_sibling(const SourceKey& key);
  /// Whether any of those is still under way.
  bool starting() const { return starting_ > 0; }

  /// Sends the request to all siblings at once, and returns their replies by URL. It blocks for up to two seconds.
  std::map<std::string, http::Reply> ask_all(http::ClientRequest request) const;

 private:
  std::optional<http::Reply> ask(const std::string& url, http::ClientRequest request);
  bool restore_from(const std::string& url, const SourceKey& key);

  ZmqFeed& feed_;
  const Secret token_;
  const http::ClientOptions client_options_;
  std::atomic<std::size_t> starting_{0};
  std::atomic<bool> stopping_{false};
  mutable std::mutex mutex_;
  std::vector<std::string> urls_;

  // These belong to the thread.
  http::BlockingClient client_;
  std::map<std::string, Time> failed_at_;
  static constexpr std::size_t max_waiting_calls = 1 << 16;
  Executor thread_{"kvatlas-peers", 1, max_waiting_calls};
};

}  // namespace kvatlas
