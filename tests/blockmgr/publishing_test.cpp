#include "blockmgr/merged_source.hpp"
#include "tests/blockmgr/fixtures.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/nats_server.hpp"
#include "tests/support/wait.hpp"

#include <cstdlib>

using namespace kvatlas;
using namespace kvatlas::test;
using namespace std::string_literals;

TEST_CASE("one variable turns publishing on, and an explicit sink or publisher wins over it") {
  const NatsServer broker;
  BlockManagerOptions options{.block_size = tokens_per_block, .device_blocks = 4, .simulated_host_blocks = 9};
  unsetenv("KVATLAS_NATS");
  CHECK(BlockManager(options).publisher() == nullptr);

  setenv("KVATLAS_NATS", broker.url().c_str(), 1);
  BlockManager manager(options);
  Recorder events;
  CHECK(BlockManager({.device_blocks = 4, .events = &events}).publisher() == nullptr);
  CHECK(BlockManager({.device_blocks = 4, .publisher = PublisherOptions()}).publisher() == nullptr);
  unsetenv("KVATLAS_NATS");

  REQUIRE(manager.publisher() != nullptr);
  CHECK(manager.publisher()->info().block_size == tokens_per_block);
  CHECK(manager.publisher()->info().capacity_blocks == std::array<std::uint64_t, tier_count>{4, 9, 0});
  serve(manager, "ABC");
  serve(manager, "XYZ");
  REQUIRE(manager.publisher()->flush(patience));
  CHECK(manager.publisher()->stats().blocks == 4 + 6);
  CHECK(manager.publisher()->stats().orphan_blocks == 0);
}

TEST_CASE("an engine serves while the broker is down, and publishes when it appears") {
  NatsServer broker;
  broker.kill();
  const PublisherOptions publishing{.nats = {.url = broker.url()}, .source = {.model = "m", .worker = "w"}};
  BlockManager manager({.block_size = tokens_per_block, .device_blocks = 4, .publisher = publishing});
  serve(manager, "ABC");
  CHECK(serve(manager, "ABC") == match_of(3));
  CHECK_FALSE(manager.publisher()->stats().connected);
  broker.start();
  CHECK(eventually([&] { return manager.publisher()->stats().messages_sent > 0; }));
  CHECK(manager.publisher()->stats().blocks == 3);
}

TEST_CASE("a hybrid model's lower tiers announce a resume point once every group has its part") {
  const NatsServer broker;
  blockmgr::MergedSource source(
      {.nats = {.url = broker.url()}, .source = {.model = "m", .worker = "w"}, .info = {.block_size = 4}});
  const auto blocks = [&] { return source.publisher().flush(patience) ? source.publisher().stats().blocks : 99; };
  source.set_cache_groups(std::array{CacheGroup{4, 8}, CacheGroup{4, 0}});
  CHECK(source.publisher().info().needs_resume_points == std::array{false, true, true});

  const std::vector<LocalHash> locals = chain("ABC");
  source.group_stored(Tier::host, 1, std::array{name("ABC")});
  source.stored(Tier::host, {},
                std::array{StoredBlock{name("A"), locals[0]}, StoredBlock{name("AB"), locals[1]},
                           StoredBlock{name("ABC"), locals[2]}});
  source.group_stored(Tier::host, 0, std::array{name("ABC")});
  CHECK(blocks() == 3);
  source.group_stored(Tier::host, 0, std::array{name("AB")});
  CHECK(blocks() == 3 + 1);
  source.group_removed(Tier::host, 1, std::array{name("ABC")});
  CHECK(blocks() == 3);
}

TEST_CASE("an engine's device cache and a manager's tiers are one source, and are cleared apart") {
  const NatsServer broker;
  blockmgr::MergedSource source(
      {.nats = {.url = broker.url()}, .source = {.model = "m", .worker = "w"}, .info = {.block_size = 4}});
  const auto blocks = [&] { return source.publisher().flush(patience) ? source.publisher().stats().blocks : 99; };
  // [1, [["BlockStored", [7], nil, TOKENS, 4, nil]]]
  const auto device_store = [&](const std::string& tokens) {
    source.read_engine_events("\x92\x01\x91\x96\xab"s + "BlockStored\x91\x07\xc0" + tokens + "\x04\xc0");
  };
  const auto host_store = [&] { source.stored(Tier::host, {}, std::array{StoredBlock{name("A"), chain("A")[0]}}); };

  for (int copy = 0; copy < 2; ++copy) device_store("\x94"s + "AAAA");
  host_store();
  CHECK(blocks() == 2);
  source.read_engine_events("\x92\x01\x91\x91\xb0"s + "AllBlocksCleared");
  CHECK(blocks() == 1);
  device_store("\x94"s + "AAAA");
  source.cleared();
  CHECK(blocks() == 1);
  host_store();
  CHECK(blocks() == 2);

  SECTION("a stored event with too few tokens for its blocks is skipped and counted") {
    device_store("\x93"s + "BBB");
    CHECK(source.skipped()[Skip::token_count] == 1);
    CHECK(blocks() == 2);
  }
}
