#include "tests/fuzz/fuzz.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::fuzz {
namespace {

TEST_CASE("each fuzz target accepts its seeds, and survives them cut short or with a byte changed") {
  for (const auto& [name, target] : targets()) {
    for (const std::string& seed : target.seeds()) {
      CAPTURE(name, seed.substr(0, 200));
      CHECK(target.run(seed));
      for (std::size_t place = 0; place < seed.size(); place += seed.size() / 16 + 1) {
        std::string changed = seed;
        changed[place] ^= 0x55;
        CHECK_NOTHROW(target.run(changed));
        CHECK_NOTHROW(target.run(seed.substr(0, place)));
      }
    }
  }
}

}  // namespace
}  // namespace kvatlas::fuzz
