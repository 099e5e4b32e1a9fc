#include "transport/zmq/engine_reader.hpp"

#include <zmq.h>

#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/wait.hpp"

namespace kvatlas {
namespace {

// An engine that sends batches without events, and a count of those that a reader has taken.
class Sender {
 public:
  Sender(EngineReader& reader, const std::string& name) {
    const std::string endpoint = "ipc://" + folder_ / name;
    const int unlimited = 0;
    zmq_setsockopt(socket_, ZMQ_SNDHWM, &unlimited, sizeof unlimited);
    zmq_setsockopt(socket_, ZMQ_LINGER, &unlimited, sizeof unlimited);
    REQUIRE(zmq_bind(socket_, endpoint.c_str()) == 0);
    reader.add({.model = "m", .worker = name}, {endpoint}, {},
               [this](std::size_t, const EngineStream& stream, const EventBatch&, const EngineLink&) {
                 taken = stream.totals().batches;
               });
    REQUIRE(test::eventually([&] {
      reader.run();
      return zmq_recv(socket_, nullptr, 0, ZMQ_DONTWAIT) >= 0;
    }));
  }
  ~Sender() {
    zmq_close(socket_);
    zmq_ctx_term(context_);
  }

  void send(const std::string& payload) {
    const std::uint64_t sequence = __builtin_bswap64(sent_++);
    zmq_send(socket_, "", 0, ZMQ_SNDMORE);
    zmq_send(socket_, &sequence, sizeof sequence, ZMQ_SNDMORE);
    zmq_send(socket_, payload.data(), payload.size(), 0);
  }

  std::uint64_t taken = 0;

 private:
  test::TempDir folder_;
  void* context_ = zmq_ctx_new();
  void* socket_ = zmq_socket(context_, ZMQ_XPUB);
  std::uint64_t sent_ = 0;
};

}  // namespace

TEST_CASE("engine reader: a flooding engine gets one bounded turn a round, so another is read meanwhile") {
  EngineReader reader;
  Sender loud(reader, "loud");
  Sender quiet(reader, "quiet");
  const std::string empty_batch = "\x92\x01\x90";
  const std::string large_batch = empty_batch + std::string(64 << 10, '\0');
  for (int i = 0; i < 200; ++i) loud.send(large_batch);
  quiet.send(empty_batch);
  // The flood is topped up by as much as a round may take, so it never runs dry.
  REQUIRE(test::eventually([&] {
    const std::uint64_t before = loud.taken;
    reader.run();
    REQUIRE(loud.taken - before <= 4);
    for (std::uint64_t i = before; i < loud.taken; ++i) loud.send(large_batch);
    return quiet.taken == 1 && loud.taken >= 200;
  }));
}

}  // namespace kvatlas
