#include <algorithm>

#include "base/line_reader.hpp"

#include <zlib.h>
#include <zstd.h>

#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"

namespace kvatlas {
namespace {

using Lines = std::vector<std::string>;

struct Reading {
  /// "NUMBER:TEXT", with "!" for a line that is too long and "~" after one that is unterminated.
  Lines lines;
  bool cut_short = false;
  std::string error;
};

Reading read_bytes(const std::string& bytes, std::size_t max_line_bytes = LineReader::default_max_line_bytes) {
  const test::TempDir folder;
  test::write_file(folder / "input", bytes);
  LineReader reader(folder / "input", max_line_bytes);
  Reading reading;
  try {
    while (const auto line = reader.next()) {
      reading.lines.push_back(std::to_string(line->number) + ":" + std::string(line->too_long ? "!" : line->text) +
                              (line->unterminated ? "~" : ""));
    }
  } catch (const std::runtime_error& error) {
    reading.error = error.what();
  }
  reading.cut_short = reader.cut_short();
  return reading;
}

std::string gzip(const std::string& text) {
  const test::TempDir folder;
  gzFile file = gzopen((folder / "out").c_str(), "wb");
  gzwrite(file, text.data(), static_cast<unsigned>(text.size()));
  gzclose(file);
  return test::read_file(folder / "out");
}

std::string zstd(const std::string& text) {
  std::string out(ZSTD_compressBound(text.size()), '\0');
  out.resize(ZSTD_compress(out.data(), out.size(), text.data(), text.size(), 1));
  return out;
}

std::string squares(std::uint64_t count) {
  std::string text;
  for (std::uint64_t i = 0; i < count; ++i) text += std::to_string(i * i) + "\n";
  return text;
}

TEST_CASE("line reader: byte-order marks, CRLF, CR and blank lines change only the numbering") {
  CHECK(read_bytes("\uFEFFone\r\n\r\n \t\n\uFEFFtwo \nthree").lines == Lines{"1:one", "4:two", "5:three~"});
  CHECK(read_bytes("one\r\rtwo\rthree").lines == Lines{"1:one", "3:two", "4:three~"});
  const std::string fills_a_read(65'535, 'a');
  CHECK(read_bytes(fills_a_read + "\r\nb\rc\n").lines == Lines{"1:" + fills_a_read, "2:b\rc"});
  CHECK(read_bytes("").lines.empty());
  CHECK(read_bytes("\n\r\n").lines.empty());
}

TEST_CASE("line reader: UTF-16 of either byte order becomes UTF-8") {
  using namespace std::string_literals;
  CHECK(read_bytes("\xFF\xFEx\0\xE9\0\r\0\n\0\x3D\xD8\x00\xDE\n\0"s).lines == Lines{"1:x\u00E9", "2:\U0001F600"});
  CHECK(read_bytes("\xFE\xFF\0x\xDC\0\0y\0\n\0"s).lines == Lines{"1:x\uFFFDy"});
}

TEST_CASE("line reader: a line over the limit is skipped and the rest is read") {
  const std::string fits(200'000, 'a');
  const Reading reading = read_bytes(fits + "\n" + fits + "b\nnext\n" + fits + fits, fits.size());
  CHECK(reading.lines == Lines{"1:" + fits, "2:!", "3:next", "4:!~"});
}

TEST_CASE("line reader: compressed files read like plain ones") {
  const auto compress = GENERATE(gzip, zstd);
  const std::string text = squares(50'000);
  const std::string packed = compress(text);
  const Lines plain = read_bytes(text).lines;

  SECTION("also when several are joined") {
    const Reading reading = read_bytes(packed + compress("") + compress("last\n"));
    Lines expected = plain;
    expected.emplace_back("50001:last");
    CHECK((reading.lines == expected));
    CHECK(!reading.cut_short);
    CHECK(reading.error.empty());
  }
  SECTION("up to the place where one is cut") {
    const Reading reading = read_bytes(packed.substr(0, packed.size() * 3 / 4));
    REQUIRE(reading.lines.size() > 10'000);
    CHECK(std::equal(reading.lines.begin(), reading.lines.end() - 1, plain.begin()));
    CHECK(reading.cut_short);
    CHECK(reading.error.empty());
  }
  SECTION("up to the place where one is damaged") {
    const Reading reading = read_bytes(packed + "this is no frame");
    CHECK((reading.lines == plain));
    CHECK_THAT(reading.error, contains("input: the compressed data is damaged"));
  }
}

TEST_CASE("line reader: errors name the file and the cause") {
  CHECK_THROWS_WITH(LineReader("/no/such.jsonl"), "cannot read /no/such.jsonl: No such file or directory");
  CHECK_THROWS_WITH(LineReader("/").next(), "cannot read /: Is a directory");
  CHECK_THAT(read_bytes("\3757zXZ").error, contains("compressed with xz"));
}

TEST_CASE("line reader: progress rises to one") {
  const test::TempDir folder;
  test::write_file(folder / "input", squares(50'000));
  LineReader reader(folder / "input");
  reader.next();
  CHECK(reader.progress().value() < 0.5);
  while (reader.next()) continue;
  CHECK(reader.progress() == 1.0);
}

}  // namespace
}  // namespace kvatlas
