#include "indexer/query/token_scan.hpp"

#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstring>

#define KVATLAS_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

namespace kvatlas::api {
namespace {

constexpr std::size_t chunk_bytes = 64;
constexpr std::size_t batch_tokens = 512;

/// One bit for each byte of a chunk.
struct Classes {
  std::uint64_t digit, zero, comma, space;
};

KVATLAS_AVX2 __m256i each_byte(char value) { return _mm256_set1_epi8(value); }

KVATLAS_AVX2 __m256i is_digit(__m256i bytes) {
  // Moves '0' to the lowest signed value, so that one comparison checks both ends of the range.
  return _mm256_cmpgt_epi8(each_byte(-128 + 10), _mm256_add_epi8(bytes, each_byte(128 - '0')));
}

KVATLAS_AVX2 std::uint64_t bits(__m256i low, __m256i high) {
  return static_cast<std::uint32_t>(_mm256_movemask_epi8(low)) |
         std::uint64_t{static_cast<std::uint32_t>(_mm256_movemask_epi8(high))} << 32;
}

KVATLAS_AVX2 std::uint64_t equal_bits(__m256i low, __m256i high, char value) {
  return bits(_mm256_cmpeq_epi8(low, each_byte(value)), _mm256_cmpeq_epi8(high, each_byte(value)));
}

KVATLAS_AVX2 Classes classify(const char* chunk) {
  const __m256i low = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(chunk));
  const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(chunk + 32));
  return {bits(is_digit(low), is_digit(high)), equal_bits(low, high, '0'), equal_bits(low, high, ','),
          equal_bits(low, high, ' ')};
}

/// The bits of the bytes that follow a set one. `previous` is the same mask of the chunk before.
std::uint64_t after(std::uint64_t mask, std::uint64_t previous) { return mask << 1 | previous >> 63; }

/// The eight bytes before the end of a number.
std::uint64_t word_before(const char* end) {
  std::uint64_t word = 0;
  std::memcpy(&word, end - sizeof word, sizeof word);
  return word;
}

/// Gives the values of the halves of four words in 32-bit lanes. The low byte of a lane of `fits` is cleared if its
/// number may be longer than the word.
[[gnu::always_inline]] KVATLAS_AVX2 inline __m256i halves_of_four(const std::uint64_t* first, __m256i& fits) {
  const __m256i words = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(first));
  __m256i outside = _mm256_xor_si256(is_digit(words), each_byte(-1));
  outside = _mm256_or_si256(outside, _mm256_srli_epi64(outside, 8));
  outside = _mm256_or_si256(outside, _mm256_srli_epi64(outside, 16));
  outside = _mm256_or_si256(outside, _mm256_srli_epi64(outside, 32));
  fits = _mm256_and_si256(fits, outside);
  const __m256i digits = _mm256_andnot_si256(outside, _mm256_and_si256(words, each_byte(0x0f)));
  const __m256i pairs = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(1 << 8 | 10));
  return _mm256_madd_epi16(pairs, _mm256_set1_epi32(1 << 16 | 100));
}

/// False if a number has more than seven digits. There must be room for seven more words.
KVATLAS_AVX2 bool convert(std::uint64_t* words, std::size_t count, Token* out) {
  std::fill_n(words + count, 7, 0);
  __m256i fits = each_byte(-1);
  for (std::size_t i = 0; i < count; i += 8) {
    const __m256i halves = _mm256_packus_epi32(halves_of_four(words + i, fits), halves_of_four(words + i + 4, fits));
    const __m256i values = _mm256_madd_epi16(halves, _mm256_set1_epi32(1 << 16 | 10000));
    // Packing works within each half of a register, which swaps the middle pairs.
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + i), _mm256_permute4x64_epi64(values, 0b11'01'10'00));
  }
  return _mm256_testc_si256(fits, _mm256_set1_epi64x(0xff)) != 0;
}

/// Appends the word before each set bit. It writes in fixed groups, past the true count, because a loop of varying
/// length would be mispredicted in every chunk.
KVATLAS_AVX2 std::size_t append_words(std::uint64_t mask, const char* chunk, std::uint64_t* out) {
  const auto count = static_cast<std::size_t>(_mm_popcnt_u64(mask));
  do {
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      *out++ = word_before(chunk + _tzcnt_u64(mask));
      mask = _blsr_u64(mask);
    }
  } while (mask != 0);
  return count;
}

KVATLAS_AVX2 std::optional<TokenScan> scan_with_avx2(std::string_view text, Token* out) {
  std::array<std::uint64_t, batch_tokens + chunk_bytes> words;
  std::size_t pending = 0;
  std::size_t count = 0;
  Classes previous{};
  std::uint64_t previous_leading_zero = 0;
  for (std::size_t at = 0; at < text.size(); at += chunk_bytes) {
    const Classes now = classify(text.data() + at);
    const std::size_t length =
        std::min<std::size_t>(_tzcnt_u64(~(now.digit | now.comma | now.space)), text.size() - at);
    const std::uint64_t inside = _bzhi_u64(~std::uint64_t{0}, static_cast<unsigned>(length));
    const std::uint64_t after_digit = after(now.digit, previous.digit);
    const std::uint64_t leading_zero = now.zero & ~after_digit;
    const std::uint64_t faults = (now.comma & ~after_digit) | (now.space & ~after(now.comma, previous.comma)) |
                                 (now.digit & after(leading_zero, previous_leading_zero));
    if ((faults & inside) != 0) return std::nullopt;
    pending += append_words(now.comma & inside, text.data() + at, &words[pending]);

    const bool last = length < chunk_bytes;
    const std::size_t end = at + length;
    if (last) {
      if (end == text.size() || text[end] != ']' || (after_digit >> length & 1) == 0) return std::nullopt;
      words[pending++] = word_before(text.data() + end);
    }
    if (last || pending >= batch_tokens) {
      if (!convert(words.data(), pending, out + count)) return std::nullopt;
      count += pending;
      pending = 0;
    }
    if (last) return TokenScan{count, end};
    previous = now;
    previous_leading_zero = leading_zero;
  }
  return std::nullopt;
}

}  // namespace

std::optional<TokenScan> scan_tokens(std::string_view text, Token* out) {
  static const bool supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  return supported ? scan_with_avx2(text, out) : std::nullopt;
}

}  // namespace kvatlas::api

#else

namespace kvatlas::api {

std::optional<TokenScan> scan_tokens(std::string_view /*text*/, Token* /*out*/) { return std::nullopt; }

}  // namespace kvatlas::api

#endif
