#include "transport/zmq/engine_reader.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "topic_routes.hpp"

namespace kvatlas {
namespace {

constexpr auto watch_interval = std::chrono::milliseconds(100);
constexpr int max_put_off_watches = 20;

}  // namespace

struct EngineReader::Port {
  Port(const std::string& where, bool binds) : endpoint(where), bind(binds), socket(where, binds), routes(binds) {}

  const std::string endpoint;
  const bool bind;
  ZmqSubscriber socket;
  TopicRoutes routes;
  Discover discover;
  ZmqHandler tap;
  /// Messages that were nobody's since the last watch, and the latest one's topic.
  std::uint64_t strays = 0;
  std::string stray_topic;
  int put_off_watches = 0;
  std::vector<EngineFollower*> touched;
};

EngineReader::EngineReader(Duration forget_after) : forget_after_(forget_after) {}
EngineReader::~EngineReader() = default;

EngineReader::Port& EngineReader::open(const std::string& endpoint, bool bind) {
  for (Port& port : ports_) {
    if (((bind && port.bind) || port.tap) && port.endpoint == endpoint) return port;
  }
  std::list<Port> opened;
  Port& port = opened.emplace_back(endpoint, bind);
  turns_.add(port.socket.descriptor(), [this, &port] { return read(port); });
  ports_.splice(ports_.end(), opened);
  return port;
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
  followers_.erase(&follower);
  if (!port.routes.followers().empty() || port.discover || port.tap) return;
  turns_.remove(port.socket.descriptor());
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

bool EngineReader::read(Port& port) {
  if (port.tap) return port.socket.read(port.tap);
  const Time now = Clock::now();
  const bool more = port.socket.read([&](const ZmqMessage& message) {
    const auto& followers = port.routes.followers();
    // A message with the wrong frames has no topic to go by.
    const bool sole = !message.fault.empty() && followers.size() == 1 && !port.discover;
    EngineFollower* follower = sole ? followers.front() : port.routes.find(message);
    if (const auto named = follower == nullptr && port.discover ? parse_topic(message.topic) : std::nullopt) {
      port.discover(named->worker, named->model);
      follower = port.routes.find(message);
    }
    if (follower == nullptr) {
      if (port.strays++ == 0) port.stray_topic = printable_topic(message.topic);
      return;
    }
    follower->receive(message, now);
    if (std::find(port.touched.begin(), port.touched.end(), follower) == port.touched.end()) {
      port.touched.push_back(follower);
    }
  });
  for (EngineFollower* follower : port.touched) {
    follower->link.connected = true;
    follower->link.error.clear();
    follower->report(now);
  }
  port.touched.clear();
  return more;
}

void EngineReader::watch(Port& port) {
  // A connection's last messages should be read before the news of its end.
  if (turns_.has_turn(port.socket.descriptor()) && ++port.put_off_watches < max_put_off_watches) return;
  port.put_off_watches = 0;
  port.socket.watch([&](int peer) {
    port.routes.peer_lost(peer);
    for (EngineFollower* follower : port.routes.followers()) {
      if (!port.bind || follower->peer.value_or(peer) == peer) follower->link_lost();
    }
  });
  if (!port.socket.connected()) turns_.give_turn(port.socket.descriptor());

  const std::uint64_t strays = std::exchange(port.strays, 0);
  const bool shared = port.discover || port.routes.followers().size() > 1;
  for (EngineFollower* follower : port.routes.followers()) {
    EngineLink& link = follower->link;
    const bool gone = shared && link.last_heard && !follower->peer;
    link.connected = port.socket.connected() && !gone;
    link.error = gone ? fmt::format("the engine's connection to {} broke", port.endpoint) : port.socket.problem();
    if (strays == 0 || link.last_heard) continue;
    link.unknown_topics += strays;
    const std::string& topic = follower->address().topic;
    link.topic_problem = fmt::format("messages come with the topic '{}', which is no worker's; this worker's is '{}'",
                                     port.stray_topic, printable_topic(topic.empty() ? follower->key().worker : topic));
  }
}

void EngineReader::run() {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(next_watch_ - Clock::now());
  turns_.run(std::max(left, std::chrono::milliseconds(0)));
  const Time now = Clock::now();
  if (now < next_watch_) return;
  next_watch_ = now + watch_interval;
  for (Port& port : ports_) watch(port);
  for (const auto& [address, entry] : followers_) entry.follower->report(now);
}

}  // namespace kvatlas
