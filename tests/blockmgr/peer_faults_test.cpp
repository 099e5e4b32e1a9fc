// Fetches under random faults. KVATLAS_FAULTS sets their number: see tests/live/peer-faults.sh.
#include <random>

#include "base/environment.hpp"
#include "tests/blockmgr/peers.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/wait.hpp"

using namespace kvatlas;
using namespace kvatlas::test;
using namespace std::chrono_literals;

TEST_CASE("peers: no fault gives a wrong block, a late write or a leaked pin") {
  enum Kind : std::uint8_t { flip, cut, freeze, kill, eviction, source_reset, own_reset, kinds };
  constexpr std::uint32_t host_blocks = 12;
  const auto memory = ordinary_memory();
  const auto tiers = std::make_shared<TierWorker>(TierWorkerOptions{memory, peer_tiers(host_blocks)});
  Engine worker({memory}, tiers);
  std::optional<Engine> source(peer_tiers(host_blocks));
  Tamperer network(address_of(*source));
  const auto host_bytes = [&] {
    std::string bytes;
    for (std::uint32_t block = 0; block < host_blocks; ++block) bytes += bytes_of(*tiers->host(), BlockId{block});
    return bytes;
  };

  std::mt19937 random(7);
  const auto random_letters = [&] {
    std::string letters(5, 'a');
    for (char& letter : letters) letter = static_cast<char>(1 + random() % 100);
    return letters;
  };
  std::size_t whole = 0;
  std::size_t broken = 0;
  for (int left = std::stoi(environment_or("KVATLAS_FAULTS", "700")); left > 0; --left) {
    const auto kind = static_cast<Kind>(random() % kinds);
    const std::string letters = random_letters();
    INFO("fault " << static_cast<int>(kind) << ", with " << left << " to go");
    source->serve(letters);
    // The reply stops somewhere, and the other faults strike while it stands there.
    const Tamperer::Fault fault = kind == flip  ? Tamperer::Fault::flip
                                  : kind == cut ? Tamperer::Fault::cut
                                                : Tamperer::Fault::freeze;
    network.plan(fault, random() % (letters.size() * worker.block_bytes()));
    auto result = start_fetch(worker, {chain(letters), {network.address()}, kind <= freeze ? 20ms : 2000ms});
    const auto has_ended = [&] { return result.wait_for(0s) == std::future_status::ready; };
    REQUIRE(eventually([&] { return network.has_struck() || has_ended(); }));

    if (kind == kill) network.lead_to(address_of(source.emplace(peer_tiers(host_blocks))));
    for (int i = 0; kind == eviction && i < 3; ++i) source->serve(random_letters());
    if (kind == source_reset) source->manager.reset();
    if (kind == own_reset) worker.manager.reset();
    if (kind != freeze) network.plan(Tamperer::Fault::none);
    ++(result.get().outcome == FetchOutcome::complete ? whole : broken);

    const std::string before = host_bytes();
    network.plan(Tamperer::Fault::none);
    REQUIRE(eventually([&] { return network.holds_nothing_back() && source->balanced(); }));
    REQUIRE(host_bytes() == before);

    const CacheHit hit = worker.serve(letters);  // it checks every byte
    if (kind == own_reset) REQUIRE(hit.tokens == 0);
    REQUIRE(worker.balanced());
    network.take_traffic();
  }
  CHECK(whole > broken / 10);
  CHECK(broken > whole / 10);
}
