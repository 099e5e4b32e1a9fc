#include "indexer/query/token_scan.hpp"

#include <random>

#include "indexer/query/json_body.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::api {
namespace {

using Tokens = std::vector<Token>;

/// Nothing if the body is refused.
std::optional<Tokens> read_tokens(std::string body) {
  const std::size_t size = body.size();
  body.append(token_scan_padding, '7');
  try {
    const JsonBody json(std::string_view(body).substr(0, size));
    const auto tokens = json.tokens();
    return Tokens(tokens.begin(), tokens.end());
  } catch (const RequestError&) {
    return std::nullopt;
  }
}

std::string random_list(std::mt19937& random, std::size_t count, Tokens& tokens) {
  const unsigned widest = 1 + random() % 32;
  const char* separator = random() % 2 == 0 ? "," : ", ";
  std::string text;
  for (std::size_t i = 0; i < count; ++i) {
    tokens.push_back(static_cast<Token>(random() >> (31 - random() % widest)));
    text.append(i == 0 ? "" : separator).append(std::to_string(tokens.back()));
  }
  return text + "]";
}

TEST_CASE("token scan: lists of every length and width are read exactly") {
  std::mt19937 random(1);
  for (std::size_t count = 1; count < 1200; ++count) {
    Tokens tokens;
    const std::string list = random_list(random, count, tokens);
    REQUIRE(read_tokens(R"({"token_ids":[)" + list + R"(,"more":[1,2]})") == tokens);
#if defined(__x86_64__)
    if (!__builtin_cpu_supports("avx2")) continue;
    const std::string padded = "1234567[" + list + std::string(token_scan_padding, '7');
    Tokens scanned(token_scan_room(list.size()));
    const auto scan = scan_tokens(std::string_view(padded).substr(8, list.size()), scanned.data());
    REQUIRE(scan.has_value() == (std::ranges::max(tokens) < 10'000'000));
    REQUIRE((!scan || (scan->count == count && scan->bytes == list.size() - 1)));
#endif
  }
}

TEST_CASE("token scan: damaged lists get the verdict that the general reader gives") {
  constexpr std::string_view alphabet = "0000123499,,,  ]-.e\n/:[\"\xb0";
  std::mt19937 random(2);
  std::size_t refused = 0;
  constexpr std::size_t rounds = 20000;
  for (std::size_t round = 0; round < rounds; ++round) {
    Tokens tokens;
    std::string rest = random_list(random, random() % 50, tokens) + "}";
    for (unsigned edits = 1 + random() % 2; edits > 0; --edits) {
      rest.replace(random() % (rest.size() + 1), random() % 2, random() % 3, alphabet[random() % alphabet.size()]);
    }
    // The scan is not tried after a tab.
    const auto expected = read_tokens("{\"token_ids\":\t[" + rest);
    if (read_tokens("{\"token_ids\":[" + rest) != expected) FAIL(rest);
    refused += expected ? 0 : 1;
  }
  CHECK(refused > rounds / 10);
  CHECK(refused < rounds - rounds / 10);
}

TEST_CASE("token scan: only the top-level token_ids counts") {
  CHECK(read_tokens(R"({"a":{"token_ids":[1]},"token_ids":[2]})") == Tokens{2});
  CHECK(read_tokens(R"({"a":{"token_ids":[1]},"\u0074oken_ids":[2]})") == Tokens{2});
  CHECK(read_tokens(R"({"a\"token_ids":[1],"token_ids":[2]})") == Tokens{2});
  CHECK(read_tokens(R"({"a":{"token_ids":[1]}})") == Tokens{});
  CHECK_FALSE(read_tokens(R"({"token_ids":[1],"token_ids":[2]})"));
  CHECK_FALSE(read_tokens(R"({"token_ids"::[1]})"));
  CHECK_FALSE(read_tokens(R"({"token_ids":[1,2)"));
}

}  // namespace
}  // namespace kvatlas::api
