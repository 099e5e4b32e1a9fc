// A leader here, and a worker in a process of its own for each rank. Their device memory is a file that both map.
#include <kvatlas/blockmgr/leader.hpp>

#include "base/decode_error.hpp"
#include "base/environment.hpp"
#include "blockmgr/src/group/messages.hpp"
#include "tests/blockmgr/child_process.hpp"
#include "tests/blockmgr/engine.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/nats_server.hpp"
#include "tests/support/wait.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>

#include <filesystem>

using namespace kvatlas;
using namespace kvatlas::test;
using namespace std::chrono_literals;

namespace {

std::shared_ptr<gpu::Storage> shared_memory(const std::string& dir, std::uint32_t rank) {
  const gpu::Layout layout = gpu::Layout::contiguous(device_blocks, small_shape);
  const std::size_t size = layout.buffer_bytes()[0];
  const int file = open((dir + "/device-" + std::to_string(rank)).c_str(), O_RDWR | O_CREAT, 0600);
  REQUIRE(ftruncate(file, static_cast<off_t>(size)) == 0);
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return gpu::Storage::borrow(gpu::Memory::ordinary, layout, {{static_cast<std::byte*>(bytes), size}},
                              std::shared_ptr<void>(bytes, [size](void* mapped) { munmap(mapped, size); }));
}

struct Group {
  TempDir dir;
  std::string address = "ipc://" + dir / "leader";
  std::vector<ChildProcess> workers;
  std::shared_ptr<TierLeader> leader;
  std::optional<Engine> engine;

  void start(std::chrono::milliseconds timeout = 60s) {
    stop();
    for (const char* rank : {"0", "1"}) {
      workers.emplace_back(
          "child that works for a leader",
          std::vector<std::string>{std::string("RANK=") + rank, "LEADER=" + address,
                                   std::string("KVATLAS_HOST_CACHE_BLOCKS=1") + rank, "KVATLAS_DISK_CACHE_BLOCKS=20",
                                   "KVATLAS_MODEL=m", "KVATLAS_DISK_DIR=" + dir.path()});
    }
    leader = std::make_shared<TierLeader>(TierLeaderOptions{address, 2, "g", patience, timeout});
    engine.emplace(std::vector{shared_memory(dir.path(), 0), shared_memory(dir.path(), 1)}, leader);
    engine->wipe_device();
  }

  void stop() {
    engine.reset();
    leader.reset();
    workers.clear();
  }
};

}  // namespace

TEST_CASE("child that works for a leader", "[.]") {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const TierOptions tiers = TierOptions::from_environment();
  const auto rank = static_cast<std::uint32_t>(std::stoi(environment_or("RANK")));
  const TierWorker worker({shared_memory(tiers.disk_dir, rank), tiers, rank, 2, environment_or("LEADER"), "g"});
  pause();
}

TEST_CASE("two groups on one host each move their own shards, through a restart") {
  Group near;
  Group far;
  far.address = "tcp://127.0.0.1:" + std::to_string(free_port());
  near.start();
  far.start();
  CHECK(near.leader->capacity(Tier::host) == 10);
  near.engine->serve("ABCD");
  far.engine->serve("AB");
  near.engine->wipe_device();
  far.engine->wipe_device();
  CHECK(near.engine->serve("ABCD") == match_of(0, 4));
  CHECK(far.engine->serve("ABCD") == match_of(0, 2));
  CHECK_THROWS_WITH(TierLeader({far.address}), contains("each group needs its own"));

  near.start();
  CHECK(near.engine->serve("ABCDE") == match_of(0, 0, 4));
  near.engine->manager.reset();
  near.start();
  CHECK(near.engine->serve("ABCDE") == match_of(0));
}

TEST_CASE_METHOD(Group, "when one rank loses its shard the hit shrinks to what all ranks hold") {
  start();
  engine->serve("ABCD");
  const std::string shard = dir / "rank-1.blocks";
  SECTION("between runs") {
    stop();
    std::filesystem::resize_file(shard, 2 * gpu::disk_alignment);
    start();
    CHECK(engine->events.held(Tier::disk).size() == 2);
  }
  SECTION("during a run") {
    start();
    std::filesystem::resize_file(shard, 2 * gpu::disk_alignment);
  }
  CHECK(engine->serve("ABCD") == match_of(0, 0, 2));
  CHECK(engine->balanced());
}

TEST_CASE_METHOD(Group, "a block counts once every rank has it, whichever is last") {
  start();
  const ChildProcess& late = workers[GENERATE(0, 1)];
  late.pause();
  Slot slot = engine->manager.open(prompt("AB"));
  engine->finish(slot);
  CHECK_FALSE(engine->manager.drain(100ms));
  CHECK(engine->events.held(Tier::host).empty());
  late.resume();
  REQUIRE(engine->manager.drain(patience));
  CHECK(engine->events.held(Tier::host).size() == 2);
}

TEST_CASE_METHOD(Group, "a stalled rank gives a miss at the deadline, and writes nothing when it wakes") {
  start(2s);
  engine->serve("ABC");
  engine->wipe_device();
  workers[1].pause();
  Slot slot = engine->manager.open(prompt("ABC"));
  CHECK(slot.match() == match_of(0, 3));
  CHECK(slot.wait() == match_of(0));
  CHECK_FALSE(leader->usable());
  CHECK(engine->serve("UVWXYZ") == match_of(0));
  workers[1].resume();
  REQUIRE(eventually([&] { return leader->usable(); }));
  CHECK(engine->serve("UVWXYZ") == match_of(6));
  engine->wipe_device();
  CHECK(engine->serve("UVWXYZ") == match_of(0, 6));
}

TEST_CASE_METHOD(Group, "with a dead rank the engine goes on without its lower tiers") {
  start(1s);
  workers[0].kill();
  CHECK(engine->serve("ABC") == match_of(0));
  CHECK(engine->events.held(Tier::host).empty());
  CHECK_THAT(engine->manager.metrics(), contains("kvatlas_tier_storage_up 0"));
  CHECK_THROWS_WITH(engine->manager.reset(), contains("rank 0 did not answer within 1000 ms"));
  CHECK(engine->balanced());
}

TEST_CASE("a leader that lacks a rank says which, and why") {
  const TempDir dir;
  const std::string address = "ipc://" + dir / "leader";
  CHECK_THROWS_WITH(TierLeader({address, 2, "g", 1ms}), contains("rank 0 of 2 did not reach the leader"));
  const TierWorker stranger({ordinary_memory(), {.host = {1}}, 0, 1, address, "other"});
  CHECK(eventually([&] {
    try {
      const TierLeader leader({address, 1, "g", 400ms});
    } catch (const std::runtime_error& error) {
      return std::string(error.what()).find("group 'other'") != std::string::npos;
    }
    return false;
  }));
  CHECK_THROWS_AS(TierLeader({"localhost:1"}), std::invalid_argument);
  CHECK_THROWS_WITH(TierWorker({ordinary_memory(), {}, 2, 2, address}), contains("no rank 2 of 2"));
}

TEST_CASE("a message that is cut short or of another version is refused") {
  const blockmgr::Command sent{.id = 7, .order = {.blocks = {{BlockId{1}, BlockId{2}, {SequenceHash{0}, {}}}}}};
  std::string bytes = encode(sent);
  CHECK(blockmgr::decode_command(bytes).order.blocks.at(0).key == sent.order.blocks[0].key);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK_THROWS_AS(blockmgr::decode_command(bytes.substr(0, size)), DecodeError);
  }
  CHECK_THROWS_AS(blockmgr::decode_report(bytes), DecodeError);
  bytes[1] = 99;
  CHECK_THROWS_WITH(blockmgr::decode_command(bytes), contains("protocol version 99"));
}
