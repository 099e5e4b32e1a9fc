#include "tests/blockmgr/peers.hpp"

#include <kvatlas/blockmgr/leader.hpp>

#include <filesystem>

#include "base/environment.hpp"
#include "blockmgr/src/peer/handshake.hpp"
#include "blockmgr/src/peer/server.hpp"
#include "tests/blockmgr/child_process.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/wait.hpp"

#include <sys/prctl.h>

#include <fstream>

using namespace kvatlas;
using namespace kvatlas::test;
using namespace std::chrono_literals;

namespace {

using Fault = Tamperer::Fault;

/// The handshake, a piece's head, and the entries of four blocks.
constexpr std::size_t bytes_before_blocks = 64 + 8 + 4 * 32;

std::shared_ptr<gpu::Storage> large_memory(std::uint32_t blocks, std::uint32_t inner = small_shape.inner) {
  return ordinary_memory(gpu::Layout::contiguous(blocks, {.layers = 2, .tokens = tokens_per_block, .inner = inner}));
}

std::uint64_t fetches(const Engine& engine, FetchOutcome outcome) {
  return engine.manager.peer_stats().fetches.at(static_cast<std::size_t>(outcome));
}

bool has_settled(const Engine& engine) {
  return eventually([&] { return engine.balanced(); });
}

TierOptions disk_only(const std::string& folder) {
  TierOptions tiers = peer_tiers(0);
  tiers.disk = {16};
  tiers.disk_dir = folder;
  return tiers;
}

/// Two ranks in this process, behind a leader.
struct RankedEngine {
  explicit RankedEngine(const TierOptions& tiers) {
    const std::string address = "ipc://" + dir / "leader";
    const std::vector memory{ordinary_memory(), ordinary_memory()};
    for (std::uint32_t rank = 0; rank < 2; ++rank)
      workers.emplace_back(TierWorkerOptions{memory[rank], tiers, rank, 2, address});
    engine.emplace(memory, std::make_shared<TierLeader>(TierLeaderOptions{address, 2, "", patience}));
  }

  TempDir dir;
  std::list<TierWorker> workers;
  std::optional<Engine> engine;
};

TierOptions nixl_tiers() {
  TierOptions tiers = peer_tiers(512);
  tiers.peers.nixl_library = environment_or("KVATLAS_NIXL_LIBRARY");
  return tiers;
}

}  // namespace

TEST_CASE("peers: a fetched prefix is a host hit with the right bytes, whichever tier lent it") {
  const TempDir dir;
  const std::string tier = GENERATE("host", "device", "disk");
  Engine source(tier == "host" ? peer_tiers() : disk_only(dir.path()), large_memory(12));
  Engine worker(peer_tiers());
  source.serve("abcd");
  if (tier != "device") source.wipe_device();

  const FetchResult result = fetch(worker, "abcd", {address_of(source)});
  CHECK(result.outcome == FetchOutcome::complete);
  CHECK(result.blocks == 4);
  CHECK(worker.serve("abcde") == match_of(0, 4));
  CHECK(source.manager.peer_stats().lent_blocks == 4);
  CHECK(has_settled(source));
  CHECK(has_settled(worker));
}

TEST_CASE("peers: only what is lacking travels, and a chain ends where the source's does") {
  Engine source(peer_tiers());
  Engine worker(peer_tiers());
  source.serve("abcd");
  worker.serve("ab");
  const FetchResult result = fetch(worker, "abcde", {address_of(source)});
  CHECK(result.outcome == FetchOutcome::missing);
  CHECK(result.blocks == 2);
  CHECK(worker.serve("abcde") == match_of(2, 2));
}

TEST_CASE("peers: a long prefix comes over several connections, and two orders for it share one transfer") {
  const std::string letters(700, 'a');
  Engine source(peer_tiers(1400), large_memory(700, 512));
  Engine worker(peer_tiers(700), large_memory(700, 512));
  source.serve(letters);
  auto first = start_fetch(worker, {chain(letters), {address_of(source)}, patience});
  auto second = start_fetch(worker, {chain(letters), {address_of(source)}, patience});
  CHECK(worker.serve(letters) == match_of(0, 700));
  CHECK(first.get().blocks + second.get().blocks == 700);
}

TEST_CASE("peers: the second source supplies what the first does not") {
  Engine partial(peer_tiers());
  Engine whole(peer_tiers());
  Engine worker(peer_tiers());
  const std::string gone = address_of(Engine(peer_tiers()));
  partial.serve("ab");
  whole.serve("abcd");
  CHECK(fetch(worker, "abcd", {gone, address_of(partial), address_of(whole)}).outcome == FetchOutcome::complete);
  CHECK(whole.manager.peer_stats().lent_blocks == 2);
  CHECK(worker.serve("abcd") == match_of(0, 4));
}

TEST_CASE("peers: a request waits for its fetch, until the deadline and no longer") {
  Engine source(peer_tiers());
  Engine worker(peer_tiers());
  source.serve("abcd");
  Tamperer network(address_of(source));
  network.plan(Fault::freeze, bytes_before_blocks + 100);

  SECTION("the blocks come") {
    auto result = start_fetch(worker, {chain("abcd"), {network.address()}, patience});
    Slot slot = worker.manager.open(prompt("abcd"));
    slot.match();
    CHECK(slot.fetching());
    CHECK(slot.loading());
    CHECK(!worker.manager.open(prompt("xy")).fetching());
    REQUIRE(eventually([&] { return network.has_struck(); }));
    network.plan(Fault::none);
    CHECK(worker.finish(slot) == match_of(0, 4));
  }
  SECTION("they do not") {
    auto result = start_fetch(worker, {chain("abcd"), {network.address()}, 50ms});
    CHECK(worker.serve("abcd") == match_of(0));
    CHECK(result.get().outcome == FetchOutcome::late);
  }
  SECTION("nobody waits for a copy") {
    auto result = start_fetch(worker, {chain("abcd"), {network.address()}, patience, false});
    CHECK(!worker.manager.open(prompt("abcd")).fetching());
    REQUIRE(eventually([&] { return network.has_struck(); }));

    // An order for a request joins it, and takes over when it fails.
    auto joined = start_fetch(worker, {chain("abcd"), {address_of(source)}, patience});
    CHECK(worker.serve("abcd") == match_of(0, 4));
    CHECK(result.get().outcome == FetchOutcome::late);
    CHECK(joined.get().blocks == 4);
  }
  CHECK(has_settled(worker));
}

TEST_CASE("peers: a source of another key, identity or epoch gives nothing, and a counter says why") {
  using blockmgr::peer::FleetKey;
  TierOptions tiers = peer_tiers();
  auto memory = ordinary_memory();
  FetchOutcome expected = FetchOutcome::wrong_identity;
  std::function<std::string(const std::string&)> address = [](const std::string& own) { return own; };

  SECTION("model") { tiers.model = "other"; }
  SECTION("weights") { tiers.revision = "other"; }
  SECTION("layout") { memory = large_memory(device_blocks, 16); }
  SECTION("key") {
    tiers.peers.key[0] = 'x';
    expected = FetchOutcome::wrong_key;
  }
  SECTION("key, behind an address that is well signed") {
    tiers.peers.key[0] = 'x';
    address = [&](const std::string& own) {
      return FleetKey(fleet_key).sign(FleetKey(tiers.peers.key).verify(own, 0));
    };
    expected = FetchOutcome::wrong_key;
  }
  SECTION("epoch") {
    address = [](const std::string& own) {
      return FleetKey(fleet_key).sign({FleetKey(fleet_key).verify(own, 0).address, 1});
    };
    expected = FetchOutcome::wrong_epoch;
  }

  Engine source(tiers, memory);
  Engine worker(peer_tiers());
  source.serve("abcd");
  CHECK(fetch(worker, "abcd", {address(address_of(source))}).outcome == expected);
  CHECK(fetches(worker, expected) == 1);
  CHECK(source.manager.peer_stats().lent_blocks == 0);
  CHECK(worker.serve("abcd") == match_of(0));
  CHECK((source.manager.peer_info().family == worker.manager.peer_info().family) ==
        (expected == FetchOutcome::wrong_epoch));
}

TEST_CASE("peers: an address without the fleet's signature is never dialled") {
  Engine source(peer_tiers());
  Engine worker(peer_tiers());
  Tamperer bystander(address_of(source));
  std::string forged = bystander.address();
  forged.back() = forged.back() == '0' ? '1' : '0';
  for (const std::string& address : {forged, forged.substr(0, forged.find('/')), std::string("/"), std::string(",")}) {
    CHECK(fetch(worker, "ab", {address}).outcome == FetchOutcome::wrong_key);
  }
  CHECK(bystander.take_traffic().empty());
}

TEST_CASE("peers: a tenant whose hashes equal another's gets none of its blocks, in any tier") {
  Engine source(peer_tiers());
  Engine worker(peer_tiers(), large_memory(12));
  // One seed for both salts stands for a collision that was chosen.
  const auto open_as = [](Engine& engine, std::string_view salt) {
    Slot slot = engine.manager.open(prompt("abcd"), {.scope = seal_scope("", salt)});
    slot.match();
    return slot;
  };
  const auto serve_as = [&](Engine& engine, std::string_view salt) {
    Slot slot = open_as(engine, salt);
    return engine.finish(slot).value();
  };
  serve_as(source, "alice");
  REQUIRE(fetch(worker, "abcd", {address_of(source)}).blocks == 4);

  CHECK(open_as(worker, "mallory").wait() == match_of(0));
  CHECK(worker.manager.peer_stats().collisions == 1);
  Slot alice = open_as(worker, "alice");
  CHECK(alice.wait() == match_of(0, 4));

  Slot mallory = open_as(worker, "mallory");
  CHECK(worker.finish(mallory) == match_of(0));
  CHECK(std::ranges::find_first_of(mallory.block_ids(), alice.block_ids()) == mallory.block_ids().end());
  CHECK(serve_as(worker, "alice") == match_of(4));
}

TEST_CASE("peers: a block without a seal is not lent") {
  Engine source(peer_tiers());
  Engine worker(peer_tiers());
  Slot slot = source.manager.open(chain("ab"), 2 * tokens_per_block + 1);
  source.finish(slot);
  CHECK(fetch(worker, "ab", {address_of(source)}).outcome == FetchOutcome::missing);
}

TEST_CASE("peers: blocks on disk are lent after a restart, unless a run without peers has replaced them") {
  const TempDir dir;
  Engine(disk_only(dir.path())).serve("abc");
  const bool replaced = GENERATE(false, true);
  if (replaced) {
    TierOptions alone = disk_only(dir.path());
    alone.peers = {};
    Engine engine(alone);
    CHECK(engine.serve("abc") == match_of(0, 0, 3));
    engine.manager.reset();
    engine.serve("xyz");
  }
  Engine source(disk_only(dir.path()));
  Engine worker(peer_tiers());
  const std::string letters = replaced ? "xyz" : "abc";
  CHECK(fetch(worker, letters, {address_of(source)}).blocks == (replaced ? 0 : 3));
  CHECK(source.serve(letters) == match_of(0, 0, 3));
}

TEST_CASE("peers: seal file 1 has these bytes for good, and so do seals") {
  const TempDir dir;
  Engine(disk_only(dir.path())).serve("a");
  const std::string golden = source_path("tests/blockmgr/golden/seal-file-v1.bin");
  if (!environment_or("KVATLAS_RECORD").empty()) std::ofstream(golden) << read_file(dir / "rank-0.seals");
  CHECK(read_file(dir / "rank-0.seals") == read_file(golden));
}

TEST_CASE("peers: they cannot pin more than half of a tier") {
  Engine source(peer_tiers(8));
  Engine worker(peer_tiers());
  source.serve("abcdef");
  const FetchResult result = fetch(worker, "abcdef", {address_of(source)});
  CHECK(result.outcome == FetchOutcome::busy);
  CHECK(result.blocks == 4);
  CHECK(has_settled(source));
}

TEST_CASE("peers: a full host tier ends a fetch, and keeps what fitted") {
  Engine source(peer_tiers());
  Engine worker(peer_tiers(3));
  source.serve("abcde");
  CHECK(fetch(worker, "abcde", {address_of(source)}).outcome == FetchOutcome::no_room);
  CHECK(worker.serve("abc") == match_of(0, 3));
}

TEST_CASE("peers: if either end asks for TLS, no block shows on the network") {
  const int asker = GENERATE(0, 1, 2);
  TierOptions source_tiers = peer_tiers();
  TierOptions worker_tiers = peer_tiers();
  source_tiers.peers.tls = asker == 1;
  worker_tiers.peers.tls = asker == 2;
  Engine source(source_tiers);
  Engine worker(worker_tiers);
  source.serve("abcd");
  Tamperer network(address_of(source));
  CHECK(fetch(worker, "abcd", {network.address()}).blocks == 4);
  CHECK(worker.serve("abcd") == match_of(0, 4));
  const std::string block = pattern(sequence_hashes(chain("a")).back(), 0, worker.block_bytes());
  CHECK((network.take_traffic().find(block) != std::string::npos) == (asker == 0));
}

TEST_CASE("peers: strangers that hold connections open do not keep a peer out") {
  using namespace blockmgr::peer;
  Engine source(peer_tiers());
  Engine worker(peer_tiers());
  source.serve("ab");
  std::vector<std::unique_ptr<Stream>> strangers;
  for (std::size_t i = 0; i < Server::max_connections + 20; ++i) {
    strangers.push_back(Stream::dial(FleetKey(fleet_key).verify(address_of(source), 0).address, Time::max()));
  }
  CHECK(fetch(worker, "ab", {address_of(source)}).blocks == 2);
}

TEST_CASE("peers: each rank fetches its own part, and a block counts only once all have it") {
#ifdef __SANITIZE_THREAD__
  return;  // These ranks share a process, and the sanitizer cannot see that libzmq orders their work.
#endif
  RankedEngine source(peer_tiers());
  RankedEngine worker(peer_tiers());
  source.engine->serve("abcd");
  const std::string address = address_of(*source.engine);
  CHECK(source.engine->manager.peer_info().family != Engine(peer_tiers()).manager.peer_info().family);

  const std::string second_is_gone = address.substr(0, address.find(',') + 1) + address_of(Engine(peer_tiers()));
  CHECK(fetch(*worker.engine, "abcd", {second_is_gone}).outcome == FetchOutcome::unreachable);
  CHECK(worker.engine->manager.lookup(chain("abcd")) == match_of(0));

  CHECK(fetch(*worker.engine, "abcd", {address}).outcome == FetchOutcome::complete);
  CHECK(worker.engine->serve("abcd") == match_of(0, 4));
  CHECK(has_settled(*source.engine));
  CHECK(has_settled(*worker.engine));
}

TEST_CASE("peers: bad options are refused with their cause") {
  const auto refusal = [](const std::function<void(TierOptions&)>& change) {
    TierOptions tiers = peer_tiers();
    change(tiers);
    try {
      const Engine engine(tiers);
    } catch (const std::exception& error) {
      return std::string(error.what());
    }
    return std::string("none");
  };
  const auto says = [](const std::string& text, const char* part) { return text.find(part) != std::string::npos; };
  const Engine other(peer_tiers());
  const std::string taken = address_of(other).substr(0, address_of(other).find('/'));
  CHECK(says(refusal([](TierOptions& tiers) { tiers.peers.key.pop_back(); }), "KVATLAS_FLEET_KEY"));
  CHECK(says(refusal([](TierOptions& tiers) { tiers.peers.listen = "0.0.0.0:0"; }), "own address"));
  CHECK(says(refusal([&](TierOptions& tiers) { tiers.peers.listen = taken; }), "in use"));
  CHECK(says(refusal([](TierOptions& tiers) { tiers.model.clear(); }), "model's name"));
  CHECK(says(refusal([](TierOptions& tiers) { tiers.host = {}; }), "host or disk tier"));
  CHECK(says(refusal([](TierOptions& tiers) { tiers.peers.nixl_library = "/missing.so"; }), "cannot load NIXL"));
}

// These need NVIDIA's package: see tests/live/nixl.sh.

TEST_CASE("child that lends by NIXL", "[.]") {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Engine source(nixl_tiers(), large_memory(200, 8192));
  source.serve(std::string(200, 'a'));
  std::ofstream(environment_or("ADDRESS_FILE")) << address_of(source) << std::endl;
  pause();
}

TEST_CASE("NIXL: blocks come past the socket, and a source that freezes or dies does no harm", "[.nixl]") {
  const TempDir dir;
  std::vector<std::string> variables{"ADDRESS_FILE=" + dir / "address"};
  for (const char* name : {"KVATLAS_NIXL_LIBRARY", "UCX_TLS", "UCX_NET_DEVICES"})
    variables.push_back(name + ("=" + environment_or(name)));
  ChildProcess source("child that lends by NIXL", variables);
  std::string address;
  REQUIRE(eventually([&] { return std::getline(std::ifstream(dir / "address"), address).good(); }));

  const std::string letters(200, 'a');
  const auto memory = large_memory(200, 8192);
  const auto tiers = std::make_shared<TierWorker>(TierWorkerOptions{memory, nixl_tiers()});
  Engine worker({memory}, tiers);
  Tamperer network(address);
  CHECK(fetch(worker, letters, {network.address()}).blocks == 200);
  CHECK(network.take_traffic().size() < worker.block_bytes());
  CHECK(worker.serve(letters) == match_of(0, 200));

  const auto host_bytes = [&] {
    return std::string(reinterpret_cast<const char*>(tiers->host()->region(0, 0).data()), 512 * worker.block_bytes());
  };
  std::size_t given_up = 0;
  for (int round = 0; round < 20; ++round) {
    worker.manager.reset();
    auto result = start_fetch(worker, {chain(letters), {address}, 200ms});
    std::this_thread::sleep_for(round * 1ms);
    source.pause();
    given_up += result.get().outcome == FetchOutcome::late;
    std::ranges::fill(std::span(tiers->host()->region(0, 0).data(), 512 * worker.block_bytes()), std::byte{});
    source.resume();
    std::this_thread::sleep_for(100ms);  // the reads that were given up now end
    CHECK(host_bytes().find_first_not_of('\0') == std::string::npos);
  }
  CHECK(given_up > 0);

  worker.manager.reset();
  network.take_traffic();
  CHECK(fetch(worker, letters, {network.address()}).blocks == 200);
  CHECK(network.take_traffic().size() < worker.block_bytes());  // the landing buffers are in use again
  CHECK(worker.serve(letters) == match_of(0, 200));

  worker.manager.reset();
  auto result = start_fetch(worker, {chain(letters), {address}, patience});
  source.kill();
  CHECK(result.get().outcome == FetchOutcome::unreachable);
  worker.serve(letters);
  CHECK(has_settled(worker));
}

TEST_CASE("peers: blocks are found by their seals alone, once a fetch that is under way has ended") {
  const auto memory = ordinary_memory();
  const auto start = [&] {
    return std::make_unique<BlockManager>(
        BlockManagerOptions{.block_size = tokens_per_block,
                            .storage = std::make_shared<TierWorker>(TierWorkerOptions{memory, peer_tiers()})});
  };
  const auto source = start();
  const auto worker = start();
  const std::array seals{Seal{{1, 1}}, Seal{{2, 2}}, Seal{{3, 3}}};
  OffloadSlot stored = source->open_offload();
  stored.append(chain("abc"), seals);
  stored.store(0, std::array{BlockId{0}, BlockId{1}, BlockId{2}});
  REQUIRE(stored.wait_for_arrivals(patience));
  CHECK(source->stats(Tier::host).cached == 3);
  CHECK_THROWS_WITH(stored.find(seals), contains("empty chain"));

  worker->fetch(
      {.blocks = chain("abc"), .sources = {source->peer_info().address}, .timeout = patience, .awaited = true});
  OffloadSlot found = worker->open_offload();
  CHECK(found.find(std::span(seals).subspan(1)) == 2);
  CHECK(std::ranges::equal(found.hashes(), stored.hashes()));
  CHECK(worker->open_offload().find(std::array{seals[0], seals[2]}) == 1);
  CHECK(worker->open_offload().find(std::array{Seal{{1, 9}}}) == 0);
  worker->reset();
  CHECK(worker->open_offload().find(seals) == 0);
}
