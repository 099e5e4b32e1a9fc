#include "indexer/src/arena.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <span>

#include "tests/support/catch.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t grain = Arena::grain_bytes;

struct Piece {
  std::span<char> bytes;
  char filling;

  void fill() const { std::ranges::fill(bytes, filling); }
  bool intact() const { return std::ranges::count(bytes, filling) == std::ssize(bytes); }
};

bool is_resident(const void* address) {
  const auto page_bytes = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  unsigned char state = 0;
  auto* const page = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(address) / page_bytes * page_bytes);
  return mincore(page, 1, &state) == 0 && (state & 1) != 0;
}

TEST_CASE("pieces that are taken, grown, trimmed and given back never overlap") {
  Arena arena;
  std::mt19937 random(1);
  std::vector<Piece> pieces;
  std::size_t grown = 0;
  for (int step = 0; step < 20'000; ++step) {
    const std::size_t bytes = grain * (1 + random() % (step % 500 == 0 ? Arena::max_cut_bytes / grain : 24));
    if (pieces.size() < 300) {
      pieces.push_back({{static_cast<char*>(arena.take(bytes)), bytes}, static_cast<char>(step)});
      pieces.back().fill();
      continue;
    }
    Piece& piece = pieces[random() % pieces.size()];
    REQUIRE(piece.intact());
    if (random() % 2 == 0 && arena.take_at(piece.bytes.data() + piece.bytes.size(), bytes)) {
      piece.bytes = {piece.bytes.data(), piece.bytes.size() + bytes};
      piece.fill();
      ++grown;
      continue;
    }
    const std::size_t kept = piece.bytes.size() - std::min(bytes, piece.bytes.size());
    arena.give_back(piece.bytes.data() + kept, piece.bytes.size() - kept);
    piece.bytes = piece.bytes.first(kept);
    std::erase_if(pieces, [](const Piece& each) { return each.bytes.empty(); });
  }
  CHECK(grown > 100);
  CHECK(std::ranges::all_of(pieces, &Piece::intact));
}

TEST_CASE("a piece of any size is found again by its ref") {
  Arena arena;
  const std::size_t bytes = GENERATE(values<std::size_t>({grain, 1 << 20, (1 << 20) + grain, 9 << 20}));
  std::vector<Piece> pieces;
  for (char filling = 1; filling < 6; ++filling) {
    pieces.push_back({{static_cast<char*>(arena.take(bytes)), bytes}, filling});
    pieces.back().fill();
  }
  for (const Piece& piece : pieces) {
    CHECK(arena.at<void>(Arena::ref_of(piece.bytes.data())) == static_cast<void*>(piece.bytes.data()));
    CHECK(piece.intact());
    arena.give_back(piece.bytes.data(), bytes);
  }
  CHECK(arena.taken_bytes() == 0);
}

TEST_CASE("the system gets back the pages between the pieces that are left") {
  constexpr std::size_t bytes = 256 << 10;
  Arena arena;
  std::vector<Piece> pieces;
  while (pieces.size() < 256) {
    pieces.push_back({{static_cast<char*>(arena.take(bytes)), bytes}, 1});
    pieces.back().fill();
  }
  // The first half leaves whole slabs free, and the second half leaves holes.
  const auto is_kept = [](std::size_t at) { return at >= 128 && at % 8 == 0; };
  for (std::size_t at = 0; at < pieces.size(); ++at) {
    if (!is_kept(at)) arena.give_back(pieces[at].bytes.data(), bytes);
  }
  CHECK(std::ranges::count_if(pieces, [](const Piece& piece) { return is_resident(&piece.bytes[bytes / 2]); }) < 64);
  for (std::size_t at = 0; at < pieces.size(); ++at) CHECK((!is_kept(at) || pieces[at].intact()));
}

}  // namespace
}  // namespace kvatlas
