#include "router/service/src/replicas/replica_report.hpp"

#include "base/decode_error.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas {
namespace {

const std::string golden =
    R"({"part":0,"replica":"r1","sources":[{"decode_blocks":30,"drain_stamp":1700000000000000,"drained":true,)"
    R"("group":"default","model":"m","prefill_tokens":200,"rank":1,"requests":2,"worker":"w"}],"version":1})";

TEST_CASE("replica report: version 1 keeps its bytes") {
  const ReplicaReport report{"r1", 0, {{{"m", "default", "w", 1}, {2, 200, 30}, {true, 1'700'000'000'000'000}}}};
  CHECK(encode(report) == golden);
  CHECK(decode_replica_report(golden).entries == report.entries);
}

TEST_CASE("replica report: damage and other versions are refused") {
  const auto with = [](const std::string& from, const std::string& to) {
    return std::string(golden).replace(golden.find(from), from.size(), to);
  };
  CHECK_THROWS_WITH(decode_replica_report(with("\"version\":1", "\"version\":2")), contains("version 2"));
  CHECK_THROWS_AS(decode_replica_report(with(":200", ":-200")), DecodeError);
  CHECK_THROWS_AS(decode_replica_report(with("\"w\"", "7")), DecodeError);
  CHECK_THROWS_AS(decode_replica_report(std::string(100'000, '[')), DecodeError);
  for (std::size_t size = 0; size < golden.size(); ++size) {
    CHECK_THROWS_AS(decode_replica_report(golden.substr(0, size)), DecodeError);
  }
}

}  // namespace
}  // namespace kvatlas
