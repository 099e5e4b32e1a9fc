#include "events/engine/msgpack_reader.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "base/decode_error.hpp"

namespace kvatlas {
namespace {

// Token ids take 1, 2, 3 or 5 bytes in no order that a branch predictor could learn, and each one's place depends on
// the one before. So the length is worked out for every byte at once, as if a value began there, and from that the
// length of two values. The walk then pays one dependent load for each pair, and no branch.
using Lanes = std::uint8_t __attribute__((vector_size(16)));

constexpr std::size_t window_bytes = 256;
constexpr std::size_t longest_value = 5;
// Values that start in a window may end beyond it.
constexpr std::size_t margin_bytes = 2 * sizeof(Lanes);

Lanes load_lanes(const void* bytes) {
  Lanes lanes;
  std::memcpy(&lanes, bytes, sizeof lanes);
  return lanes;
}

Lanes equal(Lanes lanes, std::uint8_t value) { return reinterpret_cast<Lanes>(lanes == value); }

// By a value's first byte: where its number lies in the big-endian word that starts there.
struct Field {
  std::uint32_t mask = 0;
  std::uint16_t shift = 0;
  std::uint16_t foreign = 1;
};

constexpr std::array<Field, 256> fields = [] {
  std::array<Field, 256> table{};
  std::fill_n(table.begin(), 0x80, Field{0x7f, 56, 0});
  table[0xcc] = {0xff, 48, 0};
  table[0xcd] = {0xffff, 40, 0};
  table[0xce] = {0xffffffff, 24, 0};
  return table;
}();

std::uint32_t number_at(const char* value, std::uint16_t& foreign) {
  std::uint64_t word = 0;
  std::memcpy(&word, value, sizeof word);
  const Field& field = fields[word & 0xff];
  foreign |= field.foreign;
  return static_cast<std::uint32_t>(__builtin_bswap64(word) >> field.shift) & field.mask;
}

// Reads the pairs of values that start in the next `size` bytes, a multiple of 16, and fit in `out`.
// False, with nothing consumed, if a value has another encoding.
bool read_window(const char*& at, std::size_t size, std::span<std::uint32_t>& out) {
  std::array<std::uint8_t, window_bytes + sizeof(Lanes)> one;
  std::array<std::uint8_t, window_bytes> two;
  const char* const bytes = at;
  for (std::size_t i = 0; i <= size; i += sizeof(Lanes)) {
    const Lanes tags = load_lanes(bytes + i);
    const Lanes lengths = 1 + ((equal(tags, 0xcc) & 1) | (equal(tags, 0xcd) & 2) | (equal(tags, 0xce) & 4));
    std::memcpy(&one[i], &lengths, sizeof lengths);
  }
  for (std::size_t i = 0; i < size; i += sizeof(Lanes)) {
    const Lanes first = load_lanes(&one[i]);
    const auto after = [&](std::uint8_t length) { return equal(first, length) & load_lanes(&one[i + length]); };
    const Lanes lengths = first + (after(1) | after(2) | after(3) | after(5));
    std::memcpy(&two[i], &lengths, sizeof lengths);
  }
  std::size_t place = 0;
  std::size_t count = 0;
  std::uint16_t foreign = 0;
  for (std::uint32_t* numbers = out.data(); place < size && count + 2 <= out.size(); count += 2, place += two[place]) {
    numbers[count] = number_at(bytes + place, foreign);
    numbers[count + 1] = number_at(bytes + place + one[place], foreign);
  }
  if (foreign != 0) return false;
  at += place;
  out = out.subspan(count);
  return true;
}

}  // namespace

void MsgpackReader::truncated() { throw DecodeError("the msgpack data ends in the middle of a value"); }

std::optional<bool> MsgpackReader::boolean() {
  if (take_if(0xc2)) return false;
  if (take_if(0xc3)) return true;
  return std::nullopt;
}

std::optional<std::uint64_t> MsgpackReader::other_integer(std::uint8_t tag) {
  const auto widen = [](auto number) { return static_cast<std::uint64_t>(static_cast<std::int64_t>(number)); };
  if (tag >= 0xe0) return widen(static_cast<std::int8_t>(big_endian<std::uint8_t>()));
  if (take_if(0xcc)) return big_endian<std::uint8_t>();
  if (take_if(0xcd)) return big_endian<std::uint16_t>();
  if (take_if(0xce)) return big_endian<std::uint32_t>();
  if (take_if(0xd0)) return widen(static_cast<std::int8_t>(big_endian<std::uint8_t>()));
  if (take_if(0xd1)) return widen(static_cast<std::int16_t>(big_endian<std::uint16_t>()));
  if (take_if(0xd2)) return widen(static_cast<std::int32_t>(big_endian<std::uint32_t>()));
  if (take_if(0xd3)) return big_endian<std::uint64_t>();
  return std::nullopt;
}

std::optional<std::uint32_t> MsgpackReader::uint32() {
  const char* const start = at_;
  const auto number = integer();
  if (number && *number <= std::numeric_limits<std::uint32_t>::max()) return static_cast<std::uint32_t>(*number);
  at_ = start;
  return std::nullopt;
}

std::optional<double> MsgpackReader::number() {
  if (take_if(0xca)) return std::bit_cast<float>(big_endian<std::uint32_t>());
  if (take_if(0xcb)) return std::bit_cast<double>(big_endian<std::uint64_t>());
  const auto whole = integer();
  return whole ? std::optional(static_cast<double>(static_cast<std::int64_t>(*whole))) : std::nullopt;
}

bool MsgpackReader::uint32s(std::span<std::uint32_t> out) {
  while (out.size() >= 2 && rest().size() >= margin_bytes + sizeof(Lanes)) {
    const std::size_t wanted = std::min(window_bytes, out.size() * longest_value + sizeof(Lanes) - 1);
    const std::size_t size = std::min(wanted, rest().size() - margin_bytes) / sizeof(Lanes) * sizeof(Lanes);
    if (!read_window(at_, size, out)) break;
  }
  for (std::uint32_t& slot : out) {
    const auto number = uint32();
    if (!number) return false;
    slot = *number;
  }
  return true;
}

std::optional<std::string_view> MsgpackReader::sized_bytes(int first_tag) {
  if (take_if(first_tag)) return take(big_endian<std::uint8_t>());
  if (take_if(first_tag + 1)) return take(big_endian<std::uint16_t>());
  if (take_if(first_tag + 2)) return take(big_endian<std::uint32_t>());
  return std::nullopt;
}

void MsgpackReader::skip_float_or_extension() {
  const std::uint8_t tag = peek();
  if (tag == 0xca || tag == 0xcb) {
    take(tag == 0xca ? 5 : 9);
  } else if (tag >= 0xd4 && tag <= 0xd8) {
    take(2 + (std::size_t{1} << (tag - 0xd4)));
  } else if (sized_bytes(0xc7)) {
    take(1);  // an extension's length leaves out its type
  } else {
    throw DecodeError("the data is not msgpack");
  }
}

std::string_view MsgpackReader::skip(std::uint64_t count) {
  const std::string_view start = rest();
  for (; count > 0; --count) {
    if (nil() || integer() || string()) continue;
    if (const auto elements = array()) {
      count += *elements;
    } else if (const auto pairs = map()) {
      count += std::uint64_t{2} * *pairs;
    } else if (!binary() && !boolean()) {
      skip_float_or_extension();
    }
  }
  return since(start);
}

}  // namespace kvatlas
