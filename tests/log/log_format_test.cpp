#include <filesystem>

#include "base/line_reader.hpp"
#include "events/log/src/format/log_record.hpp"
#include "log/format/rotating_file.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

std::vector<LogRecord> decode(std::string line) {
  const std::size_t size = line.size();
  line.resize(size + LineReader::padding);
  std::vector<LogRecord> records;
  LogDecoder().read({line.data(), size}, records);
  return records;
}

std::string text_of(const std::string& path) {
  std::string text;
  for (LineReader reader(path); const auto line = reader.next();) text += std::string(line->text) + "\n";
  return text;
}

TEST_CASE("log format: the golden file is read and written byte for byte") {
  const std::string path = test::source_path("tests/golden/log-v1.jsonl");
  std::string written;
  for (LineReader reader(path); const auto line = reader.next();) {
    written += encode_log_record(decode(std::string(line->text)).at(0)) + "\n";
  }
  CHECK(written == test::read_file(path));
}

TEST_CASE("log format: payloads of any length and users' text survive") {
  for (const std::string payload : {"", "a", "ab", "abc", "\xff\xfe\n"}) {
    const LogRecord record{.kind = LogRecord::Kind::frames,
                           .time = log_time_now(),
                           .source = {.model = "\"\\\n\u00e9", .worker = "<w>"},
                           .payload = payload,
                           .sequence = 7};
    const LogRecord read = decode(encode_log_record(record)).at(0);
    CHECK(read.payload == payload);
    CHECK((read.source == record.source && read.time == record.time));
  }
}

TEST_CASE("log format: a damaged line's error names the cause") {
  const std::string events = R"({"kind":"events","worker":"w","events":[{"kind":"stored","tier":)";
  const std::pair<std::string, std::string> cases[] = {
      {"{", "not valid JSON"},
      {"[]", "not a JSON object"},
      {R"({"a":1})", "not a line of a kvatlas log"},
      {R"({"kind":"stop"})", "unknown kind \"stop\""},
      {R"({"kind":"gap"})", "\"worker\" is missing"},
      {R"({"kind":"gap","worker":"w","dp_rank":4294967296})", "\"dp_rank\" is too large"},
      {R"({"kind":"gap","worker":"w","time":"noon"})", "RFC 3339"},
      {R"({"kind":"source","worker":"w","block_size":4,"group_blocks":[1]})", "one number for each tier"},
      {R"({"kind":"frames","seq":0,"payload_b64":"a"})", "not base64"},
      {R"({"kind":"start","format":"kvatlas-log","version":2})", "upgrade kvatlas"},
      {events + R"("tape"}]})", "unknown tier"},
      {events + R"("host","names":[-1],"hashes":[1]}]})", "an unsigned integer in \"names\""},
      {events + R"("host","names":[1],"hashes":[1,2]}]})", "differ in length"},
  };
  for (const auto& [line, cause] : cases) CHECK_THROWS_WITH(decode(line), contains(cause));
}

TEST_CASE("log time: RFC 3339 is read in its common spellings") {
  const LogTime noon{1'772'366'400s};
  CHECK(format_log_time(noon + 5s + 250ms) == "2026-03-01T12:00:05.250000Z");
  for (const char* text :
       {"2026-03-01T12:00:00Z", "2026-03-01 12:00", "2026-03-01T13:30:00+01:30", "2026-03-01t04:00:00.0000009-0800"}) {
    CHECK((parse_log_time(text) == noon));
  }
  for (const char* text : {"", "2026-02-30T12:00:00Z", "2026-03-01", "2026-03-01T24:00", "2026-03-01T12:00:00Zz"}) {
    CHECK(!parse_log_time(text));
  }
}

TEST_CASE("rotating file: earlier files are numbered, and only this run's are deleted") {
  const std::string suffix = GENERATE(".jsonl", ".jsonl.gz", ".jsonl.zst", "");
  const test::TempDir folder;
  test::write_file(folder / ("kv.000007" + suffix), "older\n");
  test::write_file(folder / ("kv" + suffix), "old\n");
  CHECK_THROWS_WITH(RotatingFile({.path = folder / ("kv" + suffix)}), contains("already exists"));

  RotatingFile file({.path = folder / ("kv" + suffix), .rotate_bytes = 4, .keep_files = 1, .resume = true});
  CHECK_THROWS_WITH(RotatingFile({.path = folder / ("kv" + suffix), .resume = true}), contains("another process"));
  for (const char* line : {"a", "b", "c", "d", "e"}) {
    file.write_line(line);
    file.flush();
    if (!file.rotation_due({})) continue;
    file.rotate();
    file.write_line("a long preamble");
    file.end_preamble({});
  }
  CHECK(text_of(folder / ("kv.000007" + suffix)) == "older\n");
  CHECK(text_of(folder / ("kv.000008" + suffix)) == "old\n");
  CHECK(!std::filesystem::exists(folder / ("kv.000009" + suffix)));
  CHECK(text_of(folder / ("kv.000010" + suffix)) == "a long preamble\nc\nd\n");
  CHECK(text_of(folder / ("kv" + suffix)) == "a long preamble\ne\n");
  CHECK(test::read_file(folder / ("kv" + suffix)).starts_with("a long") == !suffix.starts_with(".jsonl."));
}

TEST_CASE("rotating file: age counts from the end of the preamble") {
  const test::TempDir folder;
  RotatingFile file({.path = folder / "kv.jsonl", .rotate_after = 1h});
  file.end_preamble(Time(5h));
  CHECK(!file.rotation_due(Time(5h + 59min)));
  CHECK(file.rotation_due(Time(6h)));
}

}  // namespace
}  // namespace kvatlas
