#include "routing/openai/output_counter.hpp"

#include "tests/support/catch.hpp"

namespace kvatlas::test {
namespace {

/// Checks that the count is the same for pieces of several sizes.
std::uint32_t tokens_in(std::string_view stream) {
  OutputCounter whole;
  whole.feed(stream);
  for (const std::size_t size : {1, 7, 100}) {
    OutputCounter counter;
    for (std::size_t start = 0; start < stream.size(); start += size) counter.feed(stream.substr(start, size));
    CHECK(counter.tokens() == whole.tokens());
  }
  return whole.tokens();
}

std::string event(const std::string& choices) { return R"(data: {"id":"1","choices":[)" + choices + "]}\r\n\r\n"; }

TEST_CASE("output counter: only events with output count") {
  const std::string stream =
      event(R"({"delta":{"role":"assistant","content":""}})") + ": keep-alive\n\n" +
      event(R"({"delta":{"reasoning_content":"data: hm\n","content":null}})") + event(R"({"delta":{"content":"Hi"}})") +
      event(R"({"delta":{"tool_calls":[{"function":{"arguments":"{"}}]}})") +
      event(R"({"delta":{"content":"","tool_calls":[]},"finish_reason":"stop"})") + event("") + "data: [DONE]\n\n";
  CHECK(tokens_in(stream) == 3);
}

TEST_CASE("output counter: each choice counts, and listed ids count exactly") {
  CHECK(tokens_in(event(R"({"text":"a"},{"text":"b"},{"text":""})")) == 2);
  CHECK(tokens_in(event(R"({"text":"a b c","token_ids":[1,2,3]})") + event(R"({"text":"d","token_ids":null})")) == 4);
}

TEST_CASE("output counter: an event of another shape or of great length counts once") {
  CHECK(tokens_in("data: {\"text\":\"a\"}\n\n" + event(R"({"text":")" + std::string(100'000, 'x') + "\"}")) == 2);
}

}  // namespace
}  // namespace kvatlas::test
