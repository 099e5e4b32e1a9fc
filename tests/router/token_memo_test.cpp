#include <numeric>

#include "routing/tokens/memo.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

const Hashing hashing{.model = "m", .forms = {{16}, {40}, {16, true}}};

EngineTokens count_from(Token first, std::size_t count) {
  EngineTokens counted;
  counted.tokens.resize(count);
  std::iota(counted.tokens.begin(), counted.tokens.end(), first);
  return counted;
}

int checks_among(EditTrust& trust, int edits, const EditKind& kind = {}, bool doubted = false) {
  int checks = 0;
  while (edits-- > 0) checks += trust.record_edit(kind, doubted);
  return checks;
}

}  // namespace

TEST_CASE("memo: an edited prompt has the hashes of the whole one, and its newest tokens") {
  TokenMemo memo(1 << 20);
  for (std::uint32_t length = 1000; length < 1090; ++length) {
    EngineTokens first = count_from(0, length);
    first.images = {{7, length - 60, 30}};
    const auto remembered = memo.remember(1, HashedPrompt(first, hashing).prompt, hashing, nullptr);
    Edit edit{5, count_from(length - 5, 100)};
    edit.added.images = {{8, 3, 20}};
    EngineTokens second = count_from(0, length + 95);
    second.images = {first.images[0], {8, length - 2, 20}};

    const HashedPrompt whole(second, hashing);
    const HashedPrompt edited = remembered->edited(edit, hashing).value();
    const Prompt& prompt = edited.prompt;
    REQUIRE(prompt.length == whole.prompt.length);
    REQUIRE(prompt.hashes == whole.prompt.hashes);
    REQUIRE(prompt.other_forms.at(0).hashes == whole.prompt.other_forms.at(0).hashes);
    REQUIRE(prompt.other_forms.at(1).hashes == whole.prompt.other_forms.at(1).hashes);
    REQUIRE(prompt.first_token % prompt.block_size == 0);
    REQUIRE(prompt.first_token < length - 5);
    REQUIRE(std::ranges::equal(prompt.tokens, whole.prompt.tokens.subspan(prompt.first_token)));
    REQUIRE_FALSE(remembered->edited({500, {}}, hashing));
  }
}

TEST_CASE("memo: a difference is found in any token, also after the last whole block") {
  TokenMemo memo(1 << 20);
  const auto remembered = memo.remember(1, HashedPrompt(count_from(0, 1000), hashing).prompt, hashing, nullptr);
  CHECK_FALSE(remembered->first_difference(HashedPrompt(count_from(0, 1000), hashing).prompt));
  for (const std::size_t length : {10U, 999U, 1001U}) {
    CHECK(remembered->first_difference(HashedPrompt(count_from(0, length), hashing).prompt));
  }
  for (const std::size_t at : {0U, 500U, 999U}) {
    EngineTokens other = count_from(0, 1000);
    ++other.tokens[at];
    CHECK(remembered->first_difference(HashedPrompt(other, hashing).prompt) == at / 16 * 16);
  }
}

TEST_CASE("memo: it stays within its limit, and keeps what was used last") {
  constexpr std::size_t limit = 100'000;
  TokenMemo memo(limit);
  for (Token key = 0; key < 200; ++key) {
    memo.remember(key, HashedPrompt(count_from(key, 5000), hashing).prompt, hashing, nullptr);
    REQUIRE(memo.find(0));
    REQUIRE(memo.stats({}).bytes <= limit);
  }
  CHECK(memo.stats({}).bytes > limit / 2);
  CHECK(memo.find(199));
  CHECK_FALSE(memo.find(1));
}

TEST_CASE("memo: the turns of a chat share the memory of their hashes") {
  TokenMemo memo(1 << 30);
  auto last = memo.remember(0, HashedPrompt(count_from(0, 100'000), hashing).prompt, hashing, nullptr);
  const std::size_t first_bytes = memo.stats({}).bytes;
  for (Token turn = 1; turn <= 10; ++turn) {
    last = memo.remember(turn, last->edited({3, count_from(turn, 300)}, hashing)->prompt, hashing, last.get());
  }
  CHECK(memo.stats({}).bytes < 2 * first_bytes);
}

TEST_CASE("edit trust: the first edit of a kind and one in 32 are checked, within a budget") {
  EditTrust trust("m");
  CHECK(checks_among(trust, 1) == 1);
  CHECK(checks_among(trust, 31) == 0);
  CHECK(checks_among(trust, 1 + 320) == 11);
  CHECK(checks_among(trust, 1, {.adds_tool_result = true}) == 1);
  trust.record_skipped_check({.adds_tool_result = true});
  CHECK(checks_among(trust, 2, {.adds_tool_result = true}) == 1);
  CHECK(checks_among(trust, 1600, {}, true) <= 1600 / 16 + 6);
}

TEST_CASE("edit trust: each difference falls back for twice as long, and a late one does not count") {
  EditTrust trust("m");
  Time now{};
  for (const Duration fallback : {10min, 20min, 40min}) {
    const MemoEpoch epoch = trust.epoch(now).value();
    trust.record_difference(epoch, "what", now);
    trust.record_difference(epoch, "late", now);
    now += fallback;
    CHECK_FALSE(trust.epoch(now - 1s));
    CHECK(trust.difference(now - 1s) == "what");
    CHECK(trust.difference(now).empty());
    CHECK(trust.epoch(now).value() != epoch);
    CHECK(checks_among(trust, 1) == 1);
  }
}

}  // namespace kvatlas
