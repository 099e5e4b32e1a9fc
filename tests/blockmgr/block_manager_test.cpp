#include "tests/blockmgr/fixtures.hpp"
#include "tests/support/catch.hpp"

#include <future>

using namespace kvatlas;
using namespace kvatlas::test;

namespace {

struct Fixture {
  Recorder events;
  BlockManager manager{{.block_size = tokens_per_block, .device_blocks = 6, .events = &events}};

  ~Fixture() { CHECK(events.state().faults == 0); }
  std::uint64_t available() const { return manager.stats(Tier::device).available; }
  MutableBlock one_block() { return std::move(manager.allocate(Tier::device, 1).value().front()); }
};

std::vector<BlockId> ids(const Slot& slot) { return {slot.block_ids().begin(), slot.block_ids().end()}; }

}  // namespace

TEST_CASE_METHOD(Fixture, "a request hits the longest cached prefix") {
  CHECK(serve(manager, "ABC") == match_of(0));
  CHECK(serve(manager, "ABD") == match_of(2));
  CHECK(serve(manager, "B") == match_of(0));
  CHECK(manager.lookup(chain("ABCE")) == match_of(3));
  CHECK(events.held(Tier::device) == std::set{name("A"), name("AB"), name("ABC"), name("ABD"), name("B")});
  CHECK(events.state().stored_events == 3);
}

TEST_CASE_METHOD(Fixture, "a hit leaves the last token to compute") {
  serve(manager, "AB");
  Tokens exact = prompt("AB");
  exact.pop_back();
  CHECK(manager.open(exact).match() == match_of(1));
  CHECK(manager.open(Tokens{}).match() == match_of(0));
}

TEST_CASE_METHOD(Fixture, "another adapter or salt never hits") {
  serve(manager, "AB", {.seed = hash_seed("lora", "")});
  CHECK(serve(manager, "AB", {.seed = hash_seed("", "lora")}) == match_of(0));
  CHECK(serve(manager, "AB") == match_of(0));
  CHECK(serve(manager, "AB", {.seed = hash_seed("lora", "")}) == match_of(2));
}

TEST_CASE_METHOD(Fixture, "eviction takes the least recently used leaves and announces them together") {
  serve(manager, "ABC");
  serve(manager, "ADE");
  serve(manager, "AB");
  serve(manager, "WXYZ");
  CHECK(events.state().removals == Names{name("ABC"), name("ADE"), name("AD")});
  CHECK(events.state().removed_events == 1);
}

TEST_CASE_METHOD(Fixture, "a block of higher priority outlasts newer ones") {
  serve(manager, "AB", {.priority = 1});
  serve(manager, "CDEF");
  serve(manager, "WXYZ");
  CHECK(manager.lookup(chain("AB")) == match_of(2));
  CHECK(manager.lookup(chain("CDEF")) == match_of(0));
}

TEST_CASE_METHOD(Fixture, "running out of blocks is a value and changes nothing") {
  serve(manager, "AB");
  Slot running = manager.open(prompt("CDE"));
  REQUIRE(running.allocate(12));
  Slot waiting = manager.open(prompt("WXYZ"));
  CHECK_FALSE(waiting.allocate(16));
  CHECK_FALSE(waiting.allocate(SIZE_MAX));
  CHECK_FALSE(manager.allocate(Tier::device, 4));
  CHECK(waiting.block_ids().empty());
  CHECK(events.state().removals.empty());
  running.free();
  CHECK(waiting.allocate(16));
}

TEST_CASE_METHOD(Fixture, "two requests that compute one block end up sharing it") {
  Slot first = manager.open(prompt("AB"));
  Slot second = manager.open(prompt("AB"));
  REQUIRE((first.allocate(8) && second.allocate(8)));
  CHECK(ids(first) != ids(second));
  first.commit(8);
  second.commit(8);
  CHECK(ids(first) == ids(second));
  CHECK(available() == 4);
  CHECK(events.state().stored_events == 1);
}

TEST_CASE_METHOD(Fixture, "generated tokens are cached as their blocks fill") {
  const Tokens all = prompt("ABCD");
  const std::size_t step = GENERATE(1, 3, 7);
  Slot slot = manager.open(std::span(all).first(5));
  while (slot.token_count() < all.size()) {
    slot.append(std::span(all).subspan(slot.token_count(), std::min(step, all.size() - slot.token_count())));
    REQUIRE(slot.allocate(slot.token_count()));
    slot.commit(slot.token_count());
    CHECK(manager.lookup(chain("ABCD")) == match_of(slot.token_count() / tokens_per_block));
  }
}

TEST_CASE_METHOD(Fixture, "a preempted request keeps its tokens and a reset one keeps its prompt") {
  const Tokens all = prompt("ABC");
  Slot slot = manager.open(std::span(all).first(6));
  slot.append(std::span(all).subspan(6));
  REQUIRE(slot.allocate(all.size()));
  slot.commit(all.size());
  slot.preempt();
  CHECK(available() == 6);
  CHECK(slot.match() == match_of(3));
  slot.reset();
  CHECK(slot.token_count() == 6);
  CHECK(slot.match() == match_of(1));
  slot.append(std::span(all).subspan(6));
  CHECK(name_of(slot.hashes().back()) == name("ABC"));
  slot.free();
  CHECK((slot.token_count() == 0 && slot.hashes().empty() && available() == 6));
}

TEST_CASE_METHOD(Fixture, "a repeated lookup and an abort leave nothing pinned") {
  serve(manager, "ABC");
  {
    Slot slot = manager.open(prompt("ABC"));
    for (int i = 0; i < 3; ++i) CHECK(slot.match() == match_of(3));
    CHECK(available() == 3);
  }
  CHECK(available() == 6);
}

TEST_CASE_METHOD(Fixture, "a slot of hashes caches output that is known beforehand") {
  Slot slot = manager.open(chain("ABC"), 5);
  REQUIRE(slot.allocate(20));
  slot.commit(20);
  CHECK(events.held(Tier::device).size() == 3);
  CHECK(manager.open(chain("ABC"), 5).match() == match_of(1));
  CHECK_THROWS_AS(slot.append(prompt("A")), std::logic_error);
  CHECK_THROWS_WITH(slot.commit(21), contains("room for 20"));
}

TEST_CASE_METHOD(Fixture, "a handle holds its block and the blocks before it") {
  std::optional<Block> parent = manager.register_block(one_block(), nullptr, chain("A")[0]);
  const Block child = manager.register_block(one_block(), &*parent, chain("AB")[1]);
  const Block again = manager.register_block(one_block(), &*parent, chain("AB")[1]);
  CHECK(again.id() == child.id());
  CHECK(name_of(child.hash()) == name("AB"));
  parent.reset();
  CHECK(available() == 4);
  serve(manager, "WXYZ");
  serve(manager, "PQRS");
  CHECK(manager.match(chain("ABC")).size() == 2);
}

TEST_CASE_METHOD(Fixture, "a hash that turns up at two places in the tree matches only the first") {
  serve(manager, "AB");
  const std::array forged{static_cast<LocalHash>(name("AB"))};
  Slot slot = manager.open(forged, 5);
  CHECK(slot.match() == match_of(0));
  REQUIRE(slot.allocate(4));
  slot.commit(4);
  slot.free();
  CHECK(manager.stats(Tier::device).free == 4);
}

TEST_CASE_METHOD(Fixture, "an allocation can wait for blocks to come back") {
  auto all = manager.allocate(Tier::device, 6);
  auto waiter = std::async(std::launch::async, [&] { return manager.allocate(Tier::device, 2, patience); });
  all.reset();
  CHECK(waiter.get().value().size() == 2);
}

TEST_CASE_METHOD(Fixture, "after a reset nothing that began before it is cached") {
  serve(manager, "XY");
  Slot running = manager.open(prompt("ABC"));
  REQUIRE(running.allocate(12));
  running.commit(4);
  const std::vector<BlockId> before = ids(running);
  manager.reset();
  CHECK(events.state().clears == 1);
  CHECK(available() == 3);
  running.commit(12);
  CHECK(ids(running) == before);
  CHECK(events.held(Tier::device).empty());
  CHECK(serve(manager, "AB") == match_of(0));
  running.free();
  CHECK(available() == 6);
  CHECK(manager.lookup(chain("ABC")) == match_of(2));
}

TEST_CASE_METHOD(Fixture, "a block that is allocated before a reset and registered after it is not cached") {
  {
    auto blocks = manager.allocate(Tier::device, 1).value();
    manager.reset();
    const Block stale = manager.register_block(std::move(blocks[0]), nullptr, chain("A")[0]);
    CHECK(manager.match(chain("A")).empty());
    CHECK(events.held(Tier::device).empty());
    serve(manager, "A");
    CHECK(manager.match(chain("A")).at(0).id() != stale.id());
  }
  CHECK(manager.stats(Tier::device).available == manager.stats(Tier::device).capacity);
}

TEST_CASE("handles and slots outlive their manager") {
  Recorder events;
  auto manager =
      std::make_unique<BlockManager>(BlockManagerOptions{.block_size = 4, .device_blocks = 4, .events = &events});
  serve(*manager, "A");
  const std::vector<Block> blocks = manager->match(chain("A"));
  Slot slot = manager->open(prompt("AB"));
  manager.reset();
  CHECK(slot.match() == match_of(1));
  REQUIRE(slot.allocate(8));
  slot.commit(8);
  CHECK(slot.block_ids()[0] == blocks[0].id());
  CHECK(events.state().stored_events == 1);
}

TEST_CASE("bad options and foreign blocks are refused with the reason") {
  CHECK_THROWS_WITH(BlockManager({.block_size = 0, .device_blocks = 1}), contains("block size"));
  CHECK_THROWS_WITH(BlockManager({}), contains("device_blocks"));
  CHECK_THROWS_WITH(BlockManager({.device_blocks = max_tier_blocks + 1}), contains("limit"));
  Fixture one;
  Fixture other;
  CHECK_THROWS_WITH(one.manager.register_block(other.one_block(), nullptr, {}), contains("another manager"));
  CHECK_THROWS_AS(one.manager.allocate(Tier::disk, 1), std::invalid_argument);
  CHECK_THROWS_AS(one.manager.open_offload(), std::logic_error);
  CHECK(other.available() == 6);
}
