#include <sys/resource.h>

#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "tests/gpu/pool.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::gpu::test {
namespace {

namespace fs = std::filesystem;
using Positions = std::vector<std::uint32_t>;

// Blocks of 4,800 bytes in slots of 8,192, so that layers share pages.
const Layout& layout() {
  static const Layout value = Layout::per_layer(8, {4, 2, 3, 100, 2}, LayerOrder::outer_first);
  return value;
}
constexpr std::size_t slot_bytes = 8192;

/// Writes past this size fail, as on a full disk.
class FileSizeLimit {
 public:
  explicit FileSizeLimit(rlim_t bytes) : handler_(std::signal(SIGXFSZ, SIG_IGN)) {
    getrlimit(RLIMIT_FSIZE, &before_);
    const rlimit limit{bytes, before_.rlim_max};
    setrlimit(RLIMIT_FSIZE, &limit);
  }
  ~FileSizeLimit() {
    setrlimit(RLIMIT_FSIZE, &before_);
    std::signal(SIGXFSZ, handler_);
  }

 private:
  void (*handler_)(int);
  rlimit before_{};
};

TEST_CASE("a damaged block fails alone, and its bytes never reach the device") {
  TransferEngine engine({.threads = 1});
  Pool source(Memory::device, layout()), disk(Memory::disk, layout()), target(Memory::device, layout());
  const auto checksums = move(engine, source, disk, first_blocks(8)).checksums;
  std::string file = kvatlas::test::read_file(disk.path());
  file[2 * slot_bytes + 4799] ^= 1;
  std::fstream(disk.path(), std::ios::in | std::ios::out) << file;

  const auto layers = GENERATE(std::optional<LayerRange>(), std::optional(LayerRange{0, 1}));
  const TransferResult result = move(engine, disk, target, first_blocks(8), layers, checksums);
  CHECK(result.failed == Positions{2});
  CHECK_THAT(result.error, contains("block 2 on disk is damaged"));
  CHECK(target.as_expected());
}

TEST_CASE("a block that is read straight into host memory is checked too") {
  const Layout pages = Layout::contiguous(4, {2, 2, 16, 128, 2});
  TransferEngine engine;
  Pool source(Memory::pinned, pages), disk(Memory::disk, pages), target(Memory::pinned, pages);
  auto checksums = move(engine, source, disk, first_blocks(4)).checksums;
  std::swap(checksums[1], checksums[3]);
  CHECK(move(engine, disk, target, first_blocks(4), {}, checksums).failed == Positions{1, 3});
  checksums.pop_back();
  CHECK_THROWS_WITH(move(engine, disk, target, first_blocks(4), {}, checksums), contains("3 checksums for 4 blocks"));
}

TEST_CASE("the blocks that a truncated file has lost fail, and the others arrive") {
  TransferEngine engine;
  Pool disk(Memory::disk, layout()), target(Memory::device, layout());
  fs::resize_file(disk.path(), 6 * slot_bytes + GENERATE(0, 100, 4096));
  const TransferResult result = move(engine, disk, target, first_blocks(8));
  CHECK(result.failed == Positions{6, 7});
  CHECK_THAT(result.error, contains(disk.path() + ": the file is truncated"));
  CHECK(target.as_expected());
}

TEST_CASE("writes that find no room fail, and the others arrive") {
  TransferEngine engine;
  Pool source(Memory::device, layout()), disk(Memory::disk, layout());
  TransferResult result;
  std::string refusal;
  {
    const FileSizeLimit limit(5 * slot_bytes);
    result = move(engine, source, disk, first_blocks(8));
    try {
      Storage::open_file(disk.path() + "2", layout(), {.reserve = true});
    } catch (const std::runtime_error& error) {
      refusal = error.what();
    }
  }
  CHECK(result.failed == Positions{5, 6, 7});
  CHECK_THAT(result.error, contains("cannot write block") && contains(disk.path()));
  CHECK(disk.as_expected());
  CHECK_THAT(refusal, contains("65536 bytes"));
}

TEST_CASE("layers written at the same time make a whole block, and their checksums add up") {
  TransferEngine engine;
  for (int round = 0; round < 10; ++round) {
    Pool source(Memory::device, layout()), disk(Memory::disk, layout());
    std::vector<Completion> writes;
    for (std::uint32_t layer = 0; layer < 4; ++layer) {
      writes.push_back(engine.submit({source.storage(), disk.storage(), {{1, 5}}, LayerRange{layer, 1}}));
    }
    std::uint64_t sum = 0;
    for (const Completion& write : writes) sum += write.wait().checksums.at(0);
    disk.expect(source, {{1, 5}});
    REQUIRE(disk.as_expected());
    REQUIRE(move(engine, disk, source, {{5, 0}}, {}, {sum}).ok());
  }
}

TEST_CASE("a file keeps its blocks and the caller's header, with or without direct I/O") {
  const kvatlas::test::TempDir folder;
  const std::string path = folder / "blocks";
  TransferEngine engine;
  Pool source(Memory::pinned, layout()), target(Memory::pinned, layout());
  const bool direct_first = GENERATE(false, true);

  auto file = Storage::open_file(path, layout(), {.offset = 4096, .direct_io = direct_first, .reserve = direct_first});
  CHECK(fs::status(path).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(fs::file_size(path) == 4096 + 8 * slot_bytes);
  CHECK((direct_first || !file->direct_io()));
  std::fstream(path, std::ios::in | std::ios::out) << "header";
  const auto checksums = engine.submit({source.storage(), file, first_blocks(8)}).wait().checksums;

  file = Storage::open_file(path, layout(), {.offset = 4096, .direct_io = !direct_first});
  CHECK(kvatlas::test::read_file(path).starts_with("header"));
  fs::remove(path);  // an open file outlives its name
  CHECK(engine.submit({file, target.storage(), first_blocks(8), {}, {}, checksums}).wait().ok());
  target.expect(source, first_blocks(8));
  CHECK(target.as_expected());
}

TEST_CASE("a file that cannot be used is refused with the reason") {
  const kvatlas::test::TempDir folder;
  CHECK_THROWS_WITH(Storage::open_file(folder / "no/file", layout()), contains("no/file: No such file"));
  CHECK_THROWS_WITH(Storage::open_file("/dev/null", layout()), contains("not a regular file"));
  CHECK_THROWS_WITH(Storage::open_file(folder / "a", layout(), {.offset = 100}), contains("multiple of 4096"));
  CHECK_THROWS_WITH(Storage::open_file(folder / "a", layout())->region(0, 0), contains("has no address"));
}

TEST_CASE("a block's checksum never changes") {
  const Layout small = Layout::contiguous(1, {2, 1, 1, 300, 1});
  const auto memory = Storage::allocate(Memory::ordinary, small);
  std::memset(memory->region(0, 0).data(), 'k', 300);
  std::memset(memory->region(0, 1).data(), 'v', 300);
  const kvatlas::test::TempDir folder;
  TransferEngine engine;
  // From Python's xxhash: xxh3_64_intdigest(b"k" * 300, 0) + xxh3_64_intdigest(b"v" * 300, 1), modulo 2^64.
  CHECK(engine.submit({memory, Storage::open_file(folder / "a", small), {{0, 0}}}).wait().checksums.at(0) ==
        0x814f2a6076f23d67U);
}

}  // namespace
}  // namespace kvatlas::gpu::test
