// The feed on several threads. The end-to-end tests cover what it makes of an engine's events.
#include "feeds/zmq_feed.hpp"

#include <zmq.hpp>

#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/wait.hpp"

namespace kvatlas::test {
namespace {

TEST_CASE("zmq feed: workers on several threads are read, checkpointed, replaced and removed") {
  const TempDir folder;
  zmq::context_t context;
  std::vector<zmq::socket_t> engines;
  Catalog catalog;
  ZmqFeed feed(catalog, {.threads = 4});
  std::vector<ZmqWorker> workers;
  for (char name = 'a'; name < 'm'; ++name) {
    const ZmqWorker& worker =
        workers.emplace_back(ZmqWorker{{.model = "m", .worker = {name}}, {"ipc://" + folder / std::string{name}}});
    zmq::socket_t& engine = engines.emplace_back(context, zmq::socket_type::xpub);
    engine.set(zmq::sockopt::linger, 0);
    engine.set(zmq::sockopt::rcvtimeo, 30'000);
    engine.bind(worker.address.endpoint);
    feed.add(worker);
    zmq::message_t subscription;
    REQUIRE(engine.recv(subscription));
    engine.send(zmq::const_buffer(), zmq::send_flags::sndmore);
    engine.send(zmq::buffer(std::string(8, '\0')), zmq::send_flags::sndmore);
    engine.send(
        zmq::str_buffer("\x92\x01\x91\x96\xab"
                        "BlockStored\x91\x07\xc0\x92\x01\x02\x02\xc0"));
  }
  CHECK(feed.workers() == workers);
  for (ZmqWorker& worker : workers) {
    REQUIRE(eventually([&] { return catalog.find(worker.key)->counts().blocks[0] == 1; }));
    CHECK_FALSE(feed.checkpoint(worker.key).empty());
    // A bound endpoint belongs to the first thread, so most workers now change theirs.
    worker.address = {"ipc://" + folder / "bound", true};
    feed.add(worker);
    CHECK(catalog.find(worker.key)->counts().blocks[0] == 0);
  }
  CHECK(feed.workers() == workers);
  for (const ZmqWorker& worker : workers) feed.remove(worker.key);
  CHECK(catalog.sources().empty());
}

}  // namespace
}  // namespace kvatlas::test
