#include "tests/blockmgr/child_process.hpp"
#include "tests/blockmgr/engine.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"
#include "tests/support/wait.hpp"

#include <sys/prctl.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>

using namespace kvatlas;
using namespace kvatlas::test;
namespace fs = std::filesystem;

namespace {

constexpr std::size_t record_bytes = 48;

struct Disk {
  TempDir dir;
  TierOptions tiers{.disk = {12}, .disk_dir = dir / "cache", .model = "m", .revision = "r1", .format = "bf16"};
  std::string index = dir / "cache/rank-0.index";
  std::string blocks = dir / "cache/rank-0.blocks";

  Disk() { Engine(tiers).serve("ABCD"); }
};

void flip_byte(const std::string& path, std::size_t offset) {
  std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
  const int byte = file.seekg(static_cast<std::streamoff>(offset)).get();
  file.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(~byte));
}

std::string numbered_prompt(std::size_t number) {
  return {static_cast<char>('A' + number % 7), static_cast<char>('A' + number / 7 % 7), 'x', 'y'};
}

}  // namespace

TEST_CASE_METHOD(Disk, "after a restart the disk's blocks are announced and served") {
  Engine engine(tiers, ordinary_memory(gpu::Layout::per_layer(9, small_shape, gpu::LayerOrder::outer_first)));
  CHECK(engine.events.held(Tier::disk).size() == 4);
  CHECK(engine.events.state().stored_events == 1);
  CHECK(engine.balanced());
}

TEST_CASE_METHOD(Disk, "the disk keeps its blocks when it grows, its first when it shrinks, and its cap") {
  tiers.disk = {40};
  CHECK(Engine(tiers).serve("ABCD") == match_of(0, 0, 4));
  tiers.disk = {.gigabytes = 13'000e-9};
  Engine engine(tiers);
  CHECK(engine.serve("ABCD") == match_of(0, 0, 3));
  engine.serve("WXYZ");
  CHECK(fs::file_size(blocks) + fs::file_size(index) <= 13'000);
}

TEST_CASE_METHOD(Disk, "after a restart the blocks that were written first are evicted first") {
  tiers.disk = {6};
  Engine(tiers).serve("XY");
  Engine engine(tiers);
  engine.serve("P");
  CHECK(engine.events.state().removals == Names{name("ABCD")});
}

TEST_CASE_METHOD(Disk, "blocks of another model, revision, format or layout are a miss") {
  gpu::BlockShape shape = small_shape;
  SECTION("model") { tiers.model = "n"; }
  SECTION("revision") { tiers.revision = "r2"; }
  SECTION("format") { tiers.format = "fp16"; }
  SECTION("layout of equal size") { std::swap(shape.layers, shape.inner); }
  Engine engine(tiers, ordinary_memory(gpu::Layout::contiguous(device_blocks, shape)));
  CHECK(engine.events.held(Tier::disk).empty());
  CHECK(engine.serve("ABCD") == match_of(0));
}

TEST_CASE_METHOD(Disk, "damage between runs is a miss from the first damaged block, and heals") {
  std::size_t survivors = 0;
  SECTION("blocks deleted") { fs::remove(blocks); }
  SECTION("index deleted") { fs::remove(index); }
  SECTION("header damaged") { flip_byte(index, 17); }
  SECTION("another version") { flip_byte(index, 8); }
  SECTION("blocks truncated") { fs::resize_file(blocks, (survivors = 2) * gpu::disk_alignment + 100); }
  SECTION("index truncated") { fs::resize_file(index, (1 + (survivors = 3)) * record_bytes + 20); }
  SECTION("record damaged") { flip_byte(index, (1 + (survivors = 1)) * record_bytes + 25); }
  SECTION("block damaged") { flip_byte(blocks, (survivors = 2) * gpu::disk_alignment + 7); }
  {
    Engine engine(tiers);
    CHECK(engine.serve("ABCD") == match_of(0, 0, survivors));
    CHECK(engine.balanced());
  }
  CHECK(Engine(tiers).serve("ABCD") == match_of(0, 0, 4));
}

TEST_CASE_METHOD(Disk, "damage during a run is a miss, and is announced") {
  Engine engine(tiers);
  SECTION("truncated") { fs::resize_file(blocks, gpu::disk_alignment); }
  SECTION("overwritten") { flip_byte(blocks, gpu::disk_alignment); }
  Slot slot = engine.manager.open(prompt("ABCD"));
  CHECK(slot.match() == match_of(0, 0, 4));
  CHECK(slot.wait() == match_of(0, 0, 1));
  CHECK_FALSE(engine.events.held(Tier::disk).contains(name("AB")));
  engine.finish(slot);
}

TEST_CASE_METHOD(Disk, "a disk that takes no more bytes costs only hits") {
  Engine engine(tiers);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{5 * gpu::disk_alignment, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  engine.serve("WXYZ");
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  CHECK(engine.manager.stats(Tier::disk).failed >= 3);
  engine.wipe_device();
  CHECK(engine.serve("WXYZ").disk_blocks <= 1);
  CHECK(engine.serve("ABCD") == match_of(0, 0, 4));
  CHECK(engine.balanced());
}

TEST_CASE_METHOD(Disk, "a reset outlasts a restart") {
  Engine(tiers).manager.reset();
  CHECK(Engine(tiers).serve("ABCD") == match_of(0));
}

TEST_CASE_METHOD(Disk, "the disk tier is for its owner alone") {
  fs::permissions(blocks, fs::perms::all);
  const Engine engine(tiers);
  CHECK(fs::status(tiers.disk_dir).permissions() == fs::perms::owner_all);
  for (const std::string& file : {index, blocks}) {
    CHECK(fs::status(file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  }
}

TEST_CASE_METHOD(Disk, "a folder that cannot serve is refused with the reason") {
  fs::rename(index, dir / "elsewhere");
  fs::create_symlink(dir / "elsewhere", index);
  CHECK_THROWS_WITH(Engine(tiers), contains("symbolic link"));
  tiers.disk_dir = dir / "elsewhere/below";
  CHECK_THROWS_WITH(Engine(tiers), contains("Not a directory"));
}

TEST_CASE_METHOD(Disk, "the files equal the golden ones of version 1") {
  const std::string golden = source_path("tests/blockmgr/golden/");
  fs::resize_file(blocks, 4 * gpu::disk_alignment);
  CHECK(read_file(index) == read_file(golden + "rank-0.index"));
  CHECK(read_file(blocks) == read_file(golden + "rank-0.blocks"));
  write_file(index, read_file(golden + "rank-0.index"));
  write_file(blocks, read_file(golden + "rank-0.blocks"));
  CHECK(Engine(tiers).serve("ABCD") == match_of(0, 0, 4));
}

TEST_CASE("child that writes to disk until it is killed", "[.]") {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Engine engine(TierOptions::from_environment());
  for (std::size_t i = 0;; ++i) {
    engine.serve(numbered_prompt(i));
    if (i == 20) write_file(TierOptions::from_environment().disk_dir + "/busy", "");
  }
}

TEST_CASE("the disk tier is locked against a second process, and survives kill -9") {
  const TempDir dir;
  const TierOptions tiers{.disk = {40}, .disk_dir = dir.path(), .model = "m"};
  for (int round = 0; round < 5; ++round) {
    ChildProcess child("child that writes to disk until it is killed",
                       {"KVATLAS_DISK_CACHE_BLOCKS=40", "KVATLAS_MODEL=m", "KVATLAS_DISK_DIR=" + dir.path()});
    REQUIRE(eventually([&] { return fs::remove(dir / "busy"); }));
    CHECK_THROWS_WITH(Engine(tiers), contains("another engine is using it"));
    child.kill();

    Engine engine(tiers);
    CHECK(engine.events.held(Tier::disk).size() >= 30);
    for (std::size_t i = 0; i < 49; ++i) {
      const std::size_t announced = engine.manager.lookup(chain(numbered_prompt(i))).tokens / tokens_per_block;
      CHECK(engine.serve(numbered_prompt(i).substr(0, announced)).tokens == announced * tokens_per_block);
    }
    CHECK(engine.manager.stats(Tier::disk).onboarded >= 30);
    CHECK(engine.manager.stats(Tier::disk).failed == 0);
  }
}
