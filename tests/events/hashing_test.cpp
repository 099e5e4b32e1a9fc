#include <kvatlas/events/hashing.hpp>

#include <numeric>

#include "tests/support/catch.hpp"

namespace kvatlas {
namespace {

std::vector<Token> counting(Token first, std::size_t count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

template <typename Hash>
std::vector<std::uint64_t> values(const std::vector<Hash>& hashes) {
  std::vector<std::uint64_t> result;
  for (const Hash hash : hashes) result.push_back(static_cast<std::uint64_t>(hash));
  return result;
}

using Values = std::vector<std::uint64_t>;

TEST_CASE("hashes equal Dynamo's vectors, and a partial block has none") {
  const auto locals = local_hashes(counting(1, 15), 4);
  CHECK(values(locals) == Values{14643705804678351452U, 16777012769546811212U, 483935686894639516U});
  CHECK(values(sequence_hashes(locals)) == Values{14643705804678351452U, 4945711292740353085U, 12583592247330656132U});
  CHECK(values(local_hashes(counting(0, 16), 16)) == Values{15310707395893867146U});
  CHECK(values(local_hashes(counting(0, 64), 64)) == Values{3480597578098033343U});
  CHECK(values(local_hashes(counting(0, 512), 512)) == Values{9967019188267418660U});
}

TEST_CASE("an adapter and a salt change the local seed and leave the chain's alone") {
  const auto second = [](std::string_view lora, std::string_view salt) {
    return values(sequence_hashes(local_hashes(counting(1, 8), 4, hash_seed(lora, salt)))).back();
  };
  CHECK(second("", "") == 4945711292740353085U);
  CHECK(second("my-lora", "") == 15486599009994050725U);
  CHECK(second("", "tenant-a") == 1076233986426276607U);
  CHECK(second("my-lora", "tenant-a") == 9770935122131878621U);
}

TEST_CASE("image hashes join a block in sorted order") {
  const Values images{42, 7};
  CHECK(local_hash(counting(1, 4), HashSeed::plain, images) == LocalHash{6295130183325757331U});
}

TEST_CASE("hashing many blocks equals hashing each alone, at every block size") {
  const HashSeed seed = GENERATE(HashSeed::plain, HashSeed{0}, hash_seed("adapter", "salt"));
  for (std::uint32_t size = 1; size <= 600; size += size < 130 ? 1 : 47) {
    const auto tokens = counting(4'000'000'000U, std::size_t{size} * 19);
    std::vector<LocalHash> alone;
    for (std::size_t at = 0; at < tokens.size(); at += size) alone.push_back(local_hash({&tokens[at], size}, seed));
    REQUIRE(local_hashes(tokens, size, seed) == alone);
  }
}

TEST_CASE("a block size of zero is refused") { CHECK_THROWS_WITH(local_hashes({}, 0), contains("block size 0")); }

}  // namespace
}  // namespace kvatlas
