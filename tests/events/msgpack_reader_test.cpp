#include "events/engine/msgpack_reader.hpp"

#include <msgpack/pack.hpp>
#include <msgpack/sbuffer.hpp>
#include <random>

#include "base/decode_error.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas {

TEST_CASE("msgpack: token ids of any mix of widths are read as msgpack-cxx wrote them") {
  std::mt19937 random(1);
  for (std::size_t count = 0; count < 1500; ++count) {
    msgpack::sbuffer buffer;
    msgpack::packer packer(buffer);
    std::vector<std::uint32_t> tokens(count % 400);
    for (std::uint32_t& token : tokens) {
      // Bytes inside a number that look like the start of one.
      const std::uint32_t bits = random() % 2 == 0 ? random() : 0xcecdccce;
      token = bits >> (count % 7 == 0 ? count % 32 : random() % 32);
      random() % 1000 == 0 ? packer.pack_fix_int64(token) : packer.pack_uint32(token);
    }
    for (std::size_t after = count % 60; after > 0; --after) packer.pack_nil();
    // Of the exact size, so that a sanitizer sees any read beyond it.
    const std::vector<char> bytes(buffer.data(), buffer.data() + buffer.size());
    MsgpackReader reader({bytes.data(), bytes.size()});
    std::vector<std::uint32_t> read(tokens.size());
    REQUIRE(reader.uint32s(read));
    REQUIRE(read == tokens);
    REQUIRE(reader.rest().size() == count % 60);
  }
}

TEST_CASE("msgpack: a value that is no token id is noticed at any place") {
  std::vector<std::uint32_t> read(300);
  for (std::size_t place = 0; place < read.size(); ++place) {
    std::string bytes(400, '\x01');
    bytes[place] = "\xff\xc0\xa1\xcf"[place % 4];
    REQUIRE_FALSE(MsgpackReader(bytes).uint32s(read));
  }
}

TEST_CASE("msgpack: every type is skipped whole, and every truncation is refused") {
  msgpack::sbuffer buffer;
  msgpack::packer packer(buffer);
  const std::string body(300, 'x');
  packer.pack_array(20).pack_nil().pack_true().pack_float(1.5F).pack_double(1.5).pack_map(1).pack_int(-1).pack_array(0);
  packer.pack_int(-200).pack_int(-70000).pack_int64(-(std::int64_t{1} << 40));
  for (const std::uint32_t size : {0U, 4U, 40U, 300U}) {
    packer.pack_str(size).pack_str_body(body.data(), size).pack_bin(size).pack_bin_body(body.data(), size);
    packer.pack_ext(size, 1).pack_ext_body(body.data(), size);
  }
  const std::string whole(buffer.data(), buffer.size());
  CHECK(MsgpackReader(whole + "next").skip() == whole);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    REQUIRE_THROWS_AS(MsgpackReader(std::string_view(whole).substr(0, size)).skip(), DecodeError);
  }
}

}  // namespace kvatlas
