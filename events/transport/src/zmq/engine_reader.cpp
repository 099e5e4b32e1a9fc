#include "transport/zmq/engine_reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "topic_routes.hpp"

namespace kvatlas {
namespace {

constexpr auto watch_interval = std::chrono::milliseconds(100);

}  // namespace

/// One socket, and the followers that its messages go to.
struct EngineReader::Port {
  Port(const std::string& where, bool binds, SocketTurns& turns)
      : endpoint(where),
        bind(binds),
        routes(binds),
        socket(where, binds, turns,
               {std::bind_front(&Port::receive, this), std::bind_front(&Port::report, this),
                std::bind_front(&Port::lose, this)}) {}

  void receive(const ZmqMessage& message);
  void report();
  void lose(int peer);
  void watch();

  const std::string endpoint;
  const bool bind;
  TopicRoutes routes;
  Discover discover;
  ZmqHandler tap;
  /// Messages that were nobody's since the last watch, and the latest one's topic.
  std::uint64_t strays = 0;
  std::string stray_topic;
  /// The followers that have had a message in this turn, and when it began.
  std::vector<EngineFollower*> touched;
  Time turn_began;
  ZmqSubscriber socket;
};

EngineReader::EngineReader(Duration forget_after) : forget_after_(forget_after) {}
EngineReader::~EngineReader() = default;

EngineReader::Port& EngineReader::open(const std::string& endpoint, bool bind) {
  for (Port& port : ports_) {
    if (((bind && port.bind) || port.tap) && port.endpoint == endpoint) return port;
  }
  return ports_.emplace_back(endpoint, bind, turns_);
}

EngineFollower& EngineReader::add(const SourceKey& key, const EngineAddress& address, const EngineOptions& engine,
                                  EngineFollower::Listener listener) {
  auto made = std::make_unique<EngineFollower>(key, address, engine, forget_after_, turns_, std::move(listener));
  EngineFollower& follower = *made;
  Port& port = open(address.endpoint, address.bind);
  port.routes.add(follower);
  follower.link.connected = port.socket.connected();
  follower.link.error = port.socket.problem();
  followers_[&follower] = {std::move(made), &port};
  return follower;
}

void EngineReader::remove(EngineFollower& follower) {
  Port& port = *followers_.at(&follower).port;
  port.routes.remove(follower);
  std::erase(port.touched, &follower);
  followers_.erase(&follower);
  if (!port.routes.followers().empty() || port.discover || port.tap) return;
  ports_.remove_if([&](const Port& other) { return &other == &port; });
}

void EngineReader::listen(const std::string& endpoint, Discover discover) {
  Port& port = open(endpoint, true);
  port.discover = std::move(discover);
  port.routes.require_names();
}

const ZmqSubscriber& EngineReader::tap(const EngineAddress& address, ZmqHandler handle) {
  Port& port = open(address.endpoint, address.bind);
  port.tap = std::move(handle);
  return port.socket;
}

void EngineReader::Port::receive(const ZmqMessage& message) {
  if (tap) return tap(message);
  const auto& followers = routes.followers();
  // A message with the wrong frames has no topic to go by.
  const bool sole = !message.fault.empty() && followers.size() == 1 && !discover;
  EngineFollower* follower = sole ? followers.front() : routes.find(message);
  if (const auto named = follower == nullptr && discover ? parse_topic(message.topic) : std::nullopt) {
    discover(named->worker, named->model);
    follower = routes.find(message);
  }
  if (follower == nullptr) {
    if (strays++ == 0) stray_topic = printable_topic(message.topic);
    return;
  }
  if (touched.empty()) turn_began = Clock::now();
  if (std::ranges::count(touched, follower) == 0) touched.push_back(follower);
  follower->receive(message, turn_began);
}

void EngineReader::Port::report() {
  while (!touched.empty()) {
    EngineFollower& follower = *touched.back();
    touched.pop_back();
    follower.link.connected = true;
    follower.link.error.clear();
    follower.report(turn_began);
  }
}

void EngineReader::Port::lose(int peer) {
  report();
  routes.peer_lost(peer);
  for (EngineFollower* follower : routes.followers()) {
    if (!bind || follower->peer.value_or(peer) == peer) follower->link_lost();
  }
}

void EngineReader::Port::watch() {
  socket.watch();
  const std::uint64_t unknown = std::exchange(strays, 0);
  const bool shared = discover || routes.followers().size() > 1;
  const bool connected = socket.connected();
  for (EngineFollower* follower : routes.followers()) {
    EngineLink& link = follower->link;
    const bool gone = shared && link.last_heard && !follower->peer;
    link.connected = connected && !gone;
    link.error = gone ? fmt::format("the engine's connection to {} broke", endpoint) : socket.problem();
    if (unknown == 0 || link.last_heard) continue;
    link.unknown_topics += unknown;
    const std::string& topic = follower->address().topic;
    link.topic_problem = fmt::format("messages come with the topic '{}', which is no worker's; this worker's is '{}'",
                                     stray_topic, printable_topic(topic.empty() ? follower->key().worker : topic));
  }
}

void EngineReader::run() {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(next_watch_ - Clock::now());
  turns_.run(std::max(left, std::chrono::milliseconds(0)));
  const Time now = Clock::now();
  if (now < next_watch_) return;
  next_watch_ = now + watch_interval;
  for (Port& port : ports_) port.watch();
  for (const auto& [address, entry] : followers_) entry.follower->report(now);
}

}  // namespace kvatlas
