// Our subscriber against libzmq's own sockets.
#include "transport/zmq/zmq_subscriber.hpp"

#include <fmt/core.h>
#include <zmq.hpp>

#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/wait.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

struct Subscription {
  Subscription() { engine.set(zmq::sockopt::linger, 0); }

  /// Returns the port.
  static std::string bind(zmq::socket_t& socket) {
    socket.bind("tcp://127.0.0.1:*");
    const std::string endpoint = socket.get(zmq::sockopt::last_endpoint);
    return endpoint.substr(endpoint.rfind(':') + 1);
  }

  void open(const std::string& endpoint, bool binds) {
    const auto take = [this](const ZmqMessage& message) {
      received.emplace_back(message.fault.empty() ? message.payload : message.fault);
    };
    subscriber.emplace(endpoint, binds, turns, ZmqSubscriber::Listener{take, [] {}, [this](int) { ++losses; }});
  }

  bool run_until(const std::function<bool()>& condition) {
    return test::eventually([&] {
      subscriber->watch();
      for (int turn = 0; turn < 64; ++turn) turns.run(0ms);
      return condition();
    });
  }

  bool subscribes() {
    return run_until([this] {
      zmq::message_t notice;
      return engine.recv(notice, zmq::recv_flags::dontwait) && notice.to_string_view() == "\x01";
    });
  }

  void send(const std::string& payload) {
    engine.send(zmq::str_buffer("topic"), zmq::send_flags::sndmore);
    engine.send(zmq::str_buffer("12345678"), zmq::send_flags::sndmore);
    engine.send(zmq::buffer(payload));
  }

  zmq::context_t context;
  zmq::socket_t engine{context, zmq::socket_type::xpub};
  SocketTurns turns;
  std::optional<ZmqSubscriber> subscriber;
  std::vector<std::string> received;
  int losses = 0;
};

TEST_CASE_METHOD(Subscription, "zmq subscriber: batches of any size arrive whole and in order") {
  const std::string host = GENERATE("127.0.0.1", "localhost", "127.0.0.1:0;127.0.0.1");
  open(fmt::format("tcp://{}:{}", host, bind(engine)), false);
  REQUIRE(subscribes());
  std::vector<std::string> sent;
  for (const std::size_t size : {0, 1, 255, 256, 300'000, 7, 5'000'000, 2}) {
    send(sent.emplace_back(size, static_cast<char>('a' + sent.size())));
  }
  REQUIRE(run_until([&] { return received.size() == sent.size(); }));
  CHECK((received == sent));
  CHECK(subscriber->problem().empty());
}

TEST_CASE_METHOD(Subscription, "zmq subscriber: an engine can dial an address, an interface or a path") {
  const test::TempDir folder;
  const std::string port = [&] {
    zmq::context_t brief;
    zmq::socket_t probe(brief, zmq::socket_type::pub);
    return bind(probe);
  }();
  const std::string address = "tcp://127.0.0.1:" + port;
  const std::string path = "ipc://" + folder / "events";
  const std::string abstract = "ipc://@" + folder / "events";
  const std::array<std::pair<std::string, std::string>, 4> forms{
      {{address, address}, {"tcp://lo:" + port, address}, {path, path}, {abstract, abstract}}};
  const auto& [bound, dialled] = forms.at(GENERATE(0, 1, 2, 3));
  open(bound, true);
  engine.connect(dialled);
  REQUIRE(subscribes());
  send("batch");
  CHECK(run_until([&] { return received == std::vector<std::string>{"batch"}; }));
  engine.close();
  CHECK(run_until([&] { return losses == 1 && !subscriber->connected(); }));
}

TEST_CASE_METHOD(Subscription, "zmq subscriber: an engine's heartbeats are answered") {
  engine.set(zmq::sockopt::heartbeat_ivl, 20);
  engine.set(zmq::sockopt::heartbeat_timeout, 500);
  open("tcp://127.0.0.1:" + bind(engine), false);
  REQUIRE(subscribes());
  const auto after_the_timeout = std::chrono::steady_clock::now() + 1s;
  REQUIRE(run_until([&] { return std::chrono::steady_clock::now() > after_the_timeout; }));
  CHECK(losses == 0);
}

TEST_CASE_METHOD(Subscription, "zmq subscriber: too large a batch breaks the connection, which is made again") {
  open("tcp://127.0.0.1:" + bind(engine), false);
  REQUIRE(subscribes());
  send(std::string(max_zmq_frame_bytes + 1, 'x'));
  REQUIRE(run_until([&] { return losses == 1; }));
  REQUIRE(run_until([&] {
    send("later");
    return !received.empty();
  }));
  CHECK(received.front() == "later");
}

TEST_CASE_METHOD(Subscription, "zmq subscriber: a replay socket is named as the wrong port") {
  zmq::socket_t replay(context, zmq::socket_type::router);
  replay.set(zmq::sockopt::linger, 0);
  open("tcp://127.0.0.1:" + bind(replay), false);
  CHECK(run_until([&] { return subscriber->problem().find("is not a ZMQ publisher") != std::string::npos; }));
}

}  // namespace
}  // namespace kvatlas
