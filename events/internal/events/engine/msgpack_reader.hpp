// Reads msgpack in place, one value at a time, without allocation or recursion.
//
// It replaces msgpack-cxx because that library takes longer just to parse a batch, with an empty visitor, than kvatlas
// takes to decode, hash and batch it with this reader. bench_ingest measures both, and docs/compatibility.md has the
// figures.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string_view>

namespace kvatlas {

/// A read of the wrong type returns nothing and consumes nothing. Running out of bytes throws DecodeError.
class MsgpackReader {
 public:
  explicit MsgpackReader(std::string_view bytes) : at_(bytes.data()), end_(bytes.data() + bytes.size()) {}

  std::string_view rest() const { return {at_, static_cast<std::size_t>(end_ - at_)}; }
  /// What was read since rest() returned `earlier`.
  std::string_view since(std::string_view earlier) const { return earlier.substr(0, earlier.size() - rest().size()); }

  bool nil() { return take_if(0xc0); }
  std::optional<bool> boolean();

  /// Any integer; a negative one in two's complement.
  std::optional<std::uint64_t> integer() {
    const std::uint8_t tag = peek();
    if (tag < 0x80) return big_endian<std::uint8_t>();
    if (take_if(0xcf)) return big_endian<std::uint64_t>();
    return other_integer(tag);
  }
  /// An integer from 0 to 2^32 - 1.
  std::optional<std::uint32_t> uint32();
  /// A float of either width, or an integer that fits in 64 signed bits.
  std::optional<double> number();

  std::optional<std::string_view> string() {
    const std::uint8_t tag = peek();
    if ((tag & 0xe0) == 0xa0) return take(1 + (tag & 0x1f)).substr(1);
    return sized_bytes(0xd9);
  }
  std::optional<std::string_view> binary() { return sized_bytes(0xc4); }

  /// The number of elements, or of pairs, that follow. It is never more than the bytes that are left.
  std::optional<std::uint32_t> array() { return container(0x90, 0xdc); }
  std::optional<std::uint32_t> map() { return container(0x80, 0xde); }

  /// Fills `out` as repeated calls of uint32() would, but faster. Returns false if a value is not such an integer, and
  /// the reader's position is then undefined.
  bool uint32s(std::span<std::uint32_t> out);

  /// Passes over whole values, and returns their bytes.
  std::string_view skip(std::uint64_t count = 1);

  std::string_view take(std::size_t count) {
    if (count > rest().size()) truncated();
    at_ += count;
    return {at_ - count, count};
  }

  template <typename Word>
  Word big_endian() {
    Word word;
    std::memcpy(&word, take(sizeof word).data(), sizeof word);
    return static_cast<Word>(__builtin_bswap64(word) >> (64 - 8 * sizeof word));
  }

 private:
  [[noreturn]] static void truncated();

  std::uint8_t peek() const {
    if (at_ == end_) truncated();
    return static_cast<std::uint8_t>(*at_);
  }

  bool take_if(int tag) {
    if (peek() != tag) return false;
    ++at_;
    return true;
  }

  std::optional<std::uint32_t> container(int short_tag, int long_tag) {
    std::uint32_t count = 0;
    if ((peek() & 0xf0) == short_tag) {
      count = big_endian<std::uint8_t>() & 0x0f;
    } else if (take_if(long_tag)) {
      count = big_endian<std::uint16_t>();
    } else if (take_if(long_tag + 1)) {
      count = big_endian<std::uint32_t>();
    } else {
      return std::nullopt;
    }
    if (count > rest().size()) truncated();
    return count;
  }

  std::optional<std::uint64_t> other_integer(std::uint8_t tag);
  std::optional<std::string_view> sized_bytes(int first_tag);
  void skip_float_or_extension();

  const char* at_;
  const char* end_;
};

}  // namespace kvatlas
