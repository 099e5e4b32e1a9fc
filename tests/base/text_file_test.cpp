#include "base/text_file.hpp"

#include "base/environment.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"

namespace kvatlas {
namespace {

TEST_CASE("a small file loses its byte-order mark, and is refused beyond its limit") {
  const test::TempDir folder;
  test::write_file(folder / "a", "\uFEFFx = 1\r\n");
  CHECK(read_text_file(folder / "a", 10) == "x = 1\r\n");
  CHECK_FALSE(read_text_file(folder / "a", 9));
}

TEST_CASE("a secret that starts like a compressed or UTF-16 file is read as it is") {
  const test::TempDir folder;
  for (const std::string secret : {"BZh91", "\x1F\x8Bkey", "\xFF\xFEkey"}) {
    test::write_file(folder / "secret", secret + "\n");
    CHECK(read_secret_file(folder / "secret") == secret);
  }
}

}  // namespace
}  // namespace kvatlas
