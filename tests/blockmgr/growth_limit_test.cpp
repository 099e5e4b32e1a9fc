#include "blockmgr/src/growth_limit.hpp"

#include "tests/support/catch.hpp"

namespace kvatlas::blockmgr {
namespace {

using namespace std::chrono_literals;

/// A disk tier of ten slots on a disk with room for fewer.
struct ShortDisk {
  /// Offloads a new block as the courier does. Returns whether it was stored.
  bool offload() {
    std::vector<BlockId> slot;
    evicted += pool.take(1, slot).size();
    const bool fits = static_cast<std::size_t>(slot[0]) < room;
    if (fits) {
      ++blocks;
      const NodeId node = pool.extend(no_node, SequenceHash{blocks}, LocalHash{blocks}, 0);
      pool.fill(node, slot[0]);
      pool.unpin(node);
    } else {
      pool.give_back(slot[0]);
      limit.refused(slot[0], pool, now);
    }
    limit.tick(pool, now);
    return fits;
  }

  std::size_t offload_for(std::chrono::seconds time) {
    std::size_t stored = 0;
    for (const Time end = now + time; now < end; now += 1s) stored += offload() ? 1 : 0;
    return stored;
  }

  BlockPool pool{10};
  GrowthLimit limit;
  Time now;
  std::size_t room = 4;
  std::uint64_t blocks = 0;
  std::size_t evicted = 0;
};

TEST_CASE_METHOD(ShortDisk, "a brief shortage of disk space costs no stored block") {
  CHECK(offload_for(50s) == 4);
  now += 1h;
  CHECK(offload_for(50s) == 0);
  room = 10;
  CHECK(offload_for(6s) == 6);
  CHECK(evicted == 0);
}

TEST_CASE_METHOD(ShortDisk,
                 "in a lasting shortage the tier works as a smaller one, and grows again once there is room") {
  offload_for(70s);
  CHECK(offload_for(600s) >= 589);
  CHECK(pool.cached() == 4);
  room = 10;
  offload_for(70s);
  CHECK(pool.cached() == 10);
}

TEST_CASE_METHOD(ShortDisk, "a tier that never had any room keeps trying") {
  room = 0;
  CHECK(offload_for(200s) == 0);
  room = 10;
  CHECK(offload());
}

}  // namespace
}  // namespace kvatlas::blockmgr
