// Real publishers, a real nats-server and the feed.
#include "feeds/nats_feed.hpp"

#include <kvatlas/transport/publisher.hpp>

#include "indexer/feeds/src/fair_inbox.hpp"
#include "tests/indexer/chains.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/nats_server.hpp"
#include "tests/support/wait.hpp"

namespace kvatlas::test {
namespace {

using namespace std::chrono_literals;

const SourceKey key{.model = "org/model 1.5*", .worker = "pod.>"};

PublisherOptions publishing_to(const NatsServer& server, const SourceKey& source = key) {
  return {.nats = {.url = server.url()}, .source = source, .info = {.block_size = 4}};
}

bool holds_exactly(const Catalog& catalog, std::span<const LocalHash> prompt, std::uint32_t blocks) {
  const auto pool = catalog.pool(key.model, key.routing_group);
  if (!pool || pool->sources().front()->status().state != SyncState::exact) return false;
  const auto overlaps = pool->match(prompt);
  return (overlaps.empty() ? 0 : overlaps.front().device) == blocks;
}

TEST_CASE("nats feed: a publisher's tokens become scores, and its goodbye takes them away") {
  const NatsServer server;
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = server.url()});
  const std::vector<Token> tokens{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13};
  {
    Publisher publisher(publishing_to(server));
    const auto first = publisher.stored_tokens(std::span(tokens).first(8));
    const auto second = publisher.stored_tokens(std::span(tokens).subspan(8), first.back());
    CHECK(second == std::vector{BlockName{12583592247330656132U}});
    REQUIRE(eventually([&] { return holds_exactly(catalog, local_hashes(tokens, 4), 3); }));
    publisher.removed(Tier::device, second);
    REQUIRE(eventually([&] { return holds_exactly(catalog, local_hashes(tokens, 4), 2); }));
  }
  CHECK(eventually([&] { return catalog.sources().empty(); }));
}

TEST_CASE("nats feed: several threads follow many publishers, each from its snapshot on") {
  const NatsServer server;
  std::deque<Publisher> publishers;
  const auto chain = numbered_chain(1, 600);
  for (std::uint32_t number = 0; number < 24; ++number) {
    const SourceKey source{.model = "m", .worker = std::to_string(number / 2), .dp_rank = number % 2};
    publishers.emplace_back(publishing_to(server, source))
        .stored(Tier::device, std::nullopt, std::span(chain).first(500));
    REQUIRE(publishers.back().flush(30s));
  }
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = server.url()}, {.threads = 4});
  for (std::size_t at = 500; at < chain.size(); ++at) {
    for (Publisher& publisher : publishers) publisher.stored(Tier::device, chain[at - 1].name, {&chain[at], 1});
  }
  const auto is_whole = [&](const auto& source) {
    return source->vitals().state == SyncState::exact && source->vitals().blocks[0] == chain.size();
  };
  CHECK(eventually([&] { return std::ranges::count_if(catalog.sources(), is_whole) == 24; }));
  CHECK(eventually([&] { return feed->status().first_sync_done; }));
  for (const auto& source : catalog.sources()) feed->remove(source->key());
  CHECK(catalog.sources().empty());
}

TEST_CASE("nats feed: a late indexer catches up, with every message under a small payload limit") {
  const TempDir folder;
  write_file(folder / "nats.conf", "max_payload: 2048\n");
  const NatsServer server({"-c", folder / "nats.conf"});
  Publisher publisher(publishing_to(server));
  REQUIRE(publisher.flush(30s));
  const auto chain = numbered_chain(1, 6000);
  publisher.stored(Tier::device, std::nullopt, std::span(chain).first(3000));
  REQUIRE(publisher.flush(30s));

  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = server.url()});
  REQUIRE(eventually([&] { return holds_exactly(catalog, prompt_of(chain), 3000); }));
  publisher.stored(Tier::device, chain[2999].name, std::span(chain).subspan(3000));
  CHECK(eventually([&] { return holds_exactly(catalog, prompt_of(chain), 6000); }));
  CHECK(publisher.stats().messages_dropped == 0);
  CHECK(eventually([&] { return feed->status().first_sync_done; }));
}

TEST_CASE("nats feed: a publisher that starts without a broker announces everything once one appears") {
  NatsServer server;
  server.kill();
  Publisher publisher(publishing_to(server));
  store(publisher, "ABC");
  CHECK_FALSE(publisher.flush(50ms));
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = server.url()});
  CHECK(eventually([&] { return feed->status().last_error.starts_with("cannot reach NATS"); }));
  server.start();
  CHECK(eventually([&] { return holds_exactly(catalog, prompt_of("ABC"), 3); }));
}

TEST_CASE("nats feed: a paused broker holds up no engine and kills no worker, and what was dropped is repaired") {
  const NatsServer server;
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = server.url()});
  PublisherOptions options = publishing_to(server);
  options.max_queue_bytes = 1 << 20;
  Publisher publisher(options);
  store(publisher, "ABC");
  REQUIRE(eventually([&] { return holds_exactly(catalog, prompt_of("ABC"), 3); }));

  server.pause();
  for (std::uint64_t number = 1; publisher.stats().messages_dropped == 0; ++number) {
    const auto chain = numbered_chain(number, 10'000);
    publisher.stored(Tier::device, std::nullopt, chain);
    publisher.removed(Tier::device, names_of(chain));
  }
  remove(publisher, "C");
  REQUIRE(eventually([&] { return !feed->status().connected; }));
  CHECK_FALSE(catalog.find(key)->status().silent);
  server.resume();
  CHECK(eventually([&] { return holds_exactly(catalog, prompt_of("ABC"), 2); }));
}

TEST_CASE("nats feed: what is queued at shutdown still goes out") {
  const NatsServer server;
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = server.url()});
  REQUIRE(eventually([&] { return feed->status().connected; }));
  PublisherOptions options = publishing_to(server);
  options.say_goodbye = false;
  {
    Publisher publisher(options);
    REQUIRE(publisher.flush(30s));
    store(publisher, "ABC");
  }
  CHECK(eventually([&] { return holds_exactly(catalog, prompt_of("ABC"), 3); }));
}

TEST_CASE("nats feed: other namespaces and other models are not seen") {
  const NatsServer server;
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = server.url()}, {.models = {key.model}});
  PublisherOptions elsewhere = publishing_to(server, {.model = key.model, .worker = "elsewhere"});
  elsewhere.nats.name_space = "staging";
  const Publisher other_namespace(elsewhere);
  const Publisher other_model(publishing_to(server, {.model = "other", .worker = "w"}));
  const Publisher wanted(publishing_to(server));
  REQUIRE(eventually([&] { return feed->status().first_sync_done && catalog.find(key) != nullptr; }));
  CHECK(catalog.sources().size() == 1);
}

TEST_CASE("nats feed: a flooding sender loses only its own messages and waits only for its own") {
  FairInbox inbox(1 << 20, 8 << 20);
  std::size_t taken = 0;
  for (int count = 0; count < 100; ++count) taken += inbox.push("flood", std::string(100'000, 'f'));
  CHECK(taken == 10);
  REQUIRE(inbox.push("quiet", "q"));
  std::size_t before_quiet = 0;
  while (inbox.pop() != "q") ++before_quiet;
  CHECK(before_quiet == 3);
}

}  // namespace
}  // namespace kvatlas::test
