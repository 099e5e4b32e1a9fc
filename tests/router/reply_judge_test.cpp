#include "routing/openai/reply_judge.hpp"

#include "routing/retry_guards.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas {
namespace {

const std::string opening =
    "event: response.created\r\ndata: {\"response\":{\"error\":null},\"type\":\"response.created\"}\r\n\r\n";
const std::string output = "data: {\"choices\":[{\"text\":\"an \\\"error\\\": {}\"}]}\n\n";

TEST_CASE("reply judge: a stream is held until its first output, however it is cut") {
  const std::string stream = opening + output;
  ReplyJudge judge(200, true);
  for (std::size_t i = 0; i < stream.size(); ++i) {
    CHECK(judge.has_begun() == (i == stream.size() - 1));
    judge.feed(stream.substr(i, 1), false);
  }
  judge.feed("data: [DONE]\n\n", true);
  CHECK((judge.has_output() && !judge.failure()));
}

TEST_CASE("reply judge: errors inside a 200 are found in every engine's shape, first or last") {
  const std::string error =
      GENERATE(as<std::string>(), R"({"error": {"message": "boom", "code": 500}})",
               R"({"object":"error","message":"boom","code":500})",
               R"({"type":"error","error":{"type":"api_error","message":"boom"}})", R"({"error":"boom"})");
  for (const auto& failure :
       {judge_reply(200, false, error), judge_reply(200, true, opening + "data: " + error + "\n\n"),
        judge_reply(200, true, output + "data:" + error + "\n\ndata: [DONE]\n\n")}) {
    REQUIRE(failure);
    CHECK(failure->kind == FailureKind::error_in_reply);
    CHECK_THAT(failure->text, contains("boom"));
  }
}

TEST_CASE("reply judge: a rejection is the request's fault, and does not quote it") {
  const std::string error = R"({"error":{"message":"secret prompt","code":400}})";
  for (const auto& failure : {judge_reply(400, false, error), judge_reply(200, true, "data: " + error + "\n\n")}) {
    CHECK(failure.value().kind == FailureKind::rejected);
    CHECK(failure.value().text.find("secret") == std::string::npos);
  }
  CHECK(!judge_reply(200, false, R"({"error":null,"choices":[]})"));
}

TEST_CASE("reply judge: a keep-alive comment is let through without ending the prefill") {
  ReplyJudge judge(200, true);
  judge.feed(": ping\n\n", false);
  CHECK((judge.has_begun() && !judge.has_output()));
}

TEST_CASE("retry budget: under lasting failure, a fifth of the requests are retried") {
  RetryBudget budget;
  int retries = 0;
  for (int request = 0; request < 10'000; ++request) {
    budget.on_request();
    for (int attempt = 0; attempt < 2 && budget.has_token(Time()); ++attempt, ++retries) budget.spend();
  }
  CHECK((retries >= 2099 && retries <= 2100));
  CHECK(budget.has_token(Time() + std::chrono::seconds(1)));
}

}  // namespace
}  // namespace kvatlas
