#include "relay/engine_source.hpp"

#include <fmt/core.h>

#include <thread>

#include "base/decode_error.hpp"
#include "net/blocking_client.hpp"
#include "transport/zmq/engine_reader.hpp"

namespace kvatlas {
namespace {

constexpr auto poll_pause = std::chrono::milliseconds(50);
/// Older releases answer only after two seconds without an event.
constexpr auto poll_timeout = std::chrono::seconds(10);

class SocketSource final : public EngineSource {
 public:
  SocketSource(const SourceKey& key, const EngineSourceOptions& options, EngineFollower::Listener listener)
      : reader_(options.forget_after),
        follower_(reader_.add(key, options.address, options.engine, std::move(listener))) {}

  void run() override { reader_.run(); }
  EngineFollower& first() override { return follower_; }

 private:
  EngineReader reader_;
  EngineFollower& follower_;
};

class PolledSource final : public EngineSource {
 public:
  PolledSource(SourceKey key, EngineSourceOptions options, EngineFollower::Listener listener)
      : key_(std::move(key)),
        options_(std::move(options)),
        listener_(std::move(listener)),
        url_(Url::parse(options_.url)),
        path_(description_of(options_.engine.kind).events_path) {
    follower_of(0);
  }

  void run() override {
    std::this_thread::sleep_until(next_poll_);
    const std::string error = poll();
    next_poll_ = Clock::now() + poll_pause;
    for (auto& [rank, follower] : followers_) {
      // The engine forgets what it has sent, so a poll that failed may have lost events.
      if (!error.empty() && follower.link.connected) follower.link_lost();
      follower.link.connected = error.empty();
      follower.link.error = error;
      follower.report(Clock::now());
    }
  }

  EngineFollower& first() override { return follower_of(0); }
  PolledEvents::Capacity capacity(std::size_t index) const override {
    return events_.capacity(static_cast<std::uint32_t>(index));
  }

 private:
  /// Returns what went wrong, with the remedy.
  std::string poll() {
    std::string fault;
    try {
      const http::Reply reply = client_.fetch(url_, {.method = "POST", .target = path_}, poll_timeout);
      if (reply.status == 200) {
        take(reply.body);
        return {};
      }
      fault = fmt::format("its status is {}", reply.status);
    } catch (const DecodeError& error) {
      fault = error.what();
    } catch (const std::runtime_error& error) {
      return fmt::format("{}; check that the engine is up", error.what());
    }
    return fmt::format("the reply to POST {}{}{} is of no use: {}; check that this is the URL of trtllm-serve",
                       url_.origin, url_.path, path_, fault);
  }

  void take(const std::string& reply) {
    const Time now = Clock::now();
    const std::chrono::duration<double> time = std::chrono::system_clock::now().time_since_epoch();
    events_.read(reply, time.count(), [&](std::uint32_t rank, std::uint64_t id, std::string_view batch) {
      follower_of(rank).receive({.sequence = id, .payload = batch}, now);
    });
  }

  EngineFollower& follower_of(std::uint32_t rank) {
    const auto listener = [this, rank](std::size_t, EngineStream& stream, const EventBatch& events,
                                       const EngineLink& link) { listener_(rank, stream, events, link); };
    return followers_
        .try_emplace(rank, key_, options_.address, options_.engine, options_.forget_after, turns_, listener)
        .first->second;
  }

  const SourceKey key_;
  const EngineSourceOptions options_;
  const EngineFollower::Listener listener_;
  const Url url_;
  const std::string_view path_;
  http::BlockingClient client_;
  PolledEvents events_;
  SocketTurns turns_;  // idle, since there is no replay socket
  std::map<std::uint32_t, EngineFollower> followers_;
  Time next_poll_;
};

}  // namespace

std::unique_ptr<EngineSource> EngineSource::open(const SourceKey& key, const EngineSourceOptions& options,
                                                 EngineFollower::Listener listener) {
  if (!options.polls()) return std::make_unique<SocketSource>(key, options, std::move(listener));
  if (description_of(options.engine.kind).events_path.empty() || options.url.empty()) {
    throw std::invalid_argument("--endpoint is required, unless --engine trtllm is to be polled at --url");
  }
  if (options.address != EngineAddress{})
    throw std::invalid_argument("--bind, --topic and --replay-endpoint need --endpoint");
  return std::make_unique<PolledSource>(key, options, std::move(listener));
}

}  // namespace kvatlas
