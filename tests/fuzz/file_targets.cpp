// Files, and the messages that pass between a block manager's processes.
#include <zlib.h>
#include <zstd.h>

#include <utility>

#include "base/environment.hpp"
#include "base/line_reader.hpp"
#include "blockmgr/src/group/messages.hpp"
#include "events/log/src/frame_streams.hpp"
#include "events/log/src/log_input.hpp"
#include "events/log/src/timeline.hpp"
#include "events/transport/src/nats_credentials.hpp"
#include "router/service/src/workers/worker_lists.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "tests/support/files.hpp"
#include "tools/workload/trace.hpp"

namespace kvatlas::fuzz {
namespace {

const Registration lines(
    "lines",
    [](std::string_view input) {
      constexpr std::size_t max_line_bytes = 100;
      const ScratchFile file(input);
      LineReader reader(file.path(), max_line_bytes);
      return accepts([&] {
        std::uint64_t number = 0;
        while (const auto line = reader.next()) {
          require(std::exchange(number, line->number) < line->number, "line numbers rise");
          require(line->text.size() <= max_line_bytes && line->text.empty() == line->too_long, "lines fit the limit");
          require(line->text.find('\n') == std::string_view::npos, "a line holds no line break");
        }
      });
    },
    [] {
      using namespace std::string_literals;
      const std::string text = "\uFEFFone\r\n\n" + std::string(200, 'x') + "\nlast";
      std::string zstd(ZSTD_compressBound(text.size()), '\0');
      zstd.resize(ZSTD_compress(zstd.data(), zstd.size(), text.data(), text.size(), 1));
      const ScratchFile gzip("");
      gzFile out = gzopen(gzip.path().c_str(), "wb");
      gzputs(out, text.c_str());
      gzclose(out);
      return Seeds{text, zstd + zstd, test::read_file(gzip.path()), "\xFF\xFEx\0\x3D\xD8\x00\xDE\n\0"s};
    });

const Registration event_log(
    "event-log",
    [](std::string_view input) {
      const ScratchFile file(input);
      Catalog catalog;
      logs::LogState state(catalog, {.event_by_event = input.size() % 2 == 0}, {});
      logs::FrameStreams streams(state, {});
      logs::Timeline timeline("", 1);
      bool whole = true;
      return accepts<std::runtime_error>([&] {
               logs::LogInput log({file.path()});
               while (const LogRecord* record = log.next()) {
                 timeline.admit(*record);
                 timeline.due();
                 if (record->time) encode_log_record(*record);
                 const bool frames = record->kind == LogRecord::Kind::frames;
                 whole &= accepts([&] { frames ? streams.live(*record, Time()) : state.play(*record); });
               }
               state.finish();
               whole &= log.totals().damaged_lines == 0;
             }) &&
             whole;
    },
    [] {
      return Seeds{
          test::read_file(test::source_path("tests/golden/log-v1.jsonl")),
          R"({"timestamp":12,"event":{"worker_id":7,"event":{"event_id":2,"data":{"removed":{"block_hashes":[1]}}}}})"
          "\n"
          R"({"worker_id":7,"event":{"event_id":4,"data":"cleared"}})"};
    });

const Registration trace(
    "trace",
    [](std::string_view input) {
      const ScratchFile file(input);
      return accepts<std::runtime_error>([&] {
        std::vector<Token> tokens;
        for (const TraceRequest& request : read_trace(file.path())) {
          fill_tokens(request, tokens);
          require(tokens.size() == request.input_length && request.timestamp_ms >= 0, "a request can be played");
          require(block_hashes(request, 48).size() >= request.input_length / 48, "a request can be simulated");
        }
      });
    },
    [] {
      Seeds seeds{R"({"timestamp": 5.5, "input_length": 600, "output_length": 7, "hash_ids": [0, 1]})"
                  "\n"
                  R"({"timestamp": 0, "input_length": 1, "output_length": 1, "hash_ids": [18446744073709551615]})"};
      for (const std::string name : {"aiperf", "dynamo-request-trace", "qwen-bailian", "recorded-v1"}) {
        seeds.push_back(test::read_file(test::source_path("tests/golden/traces/" + name + ".jsonl")));
      }
      return seeds;
    });

const Registration config(
    "config",
    [](std::string_view input) {
      const WorkerSpec defaults{.key = {.model = "m"}};
      const std::string text(input);
      const bool as_flag = accepts<std::invalid_argument>([&] { workers_from_flags({text}, defaults); });
      return accepts<std::invalid_argument>([&] { workers_from_config(parse_config(text, "f"), "f", defaults); }) ||
             as_flag;
    },
    [] {
      return Seeds{
          "policy = 'default'\nthreads = 2\nmodels = ['a', 'b']\n[[workers]]\ninstance_id = 7\ndp_rank = 1\n"
          "endpoint = 'tcp://h:5557'\nbind = false\nurl = \"http://[::1]:8000/x\"\nengine = 'sglang'\n",
          "7:1=tcp://h:5557+http://h:8000"};
    });

const Registration secrets(
    "secrets",
    [](std::string_view input) {
      const ScratchFile file(input);
      accepts<std::runtime_error>([&] {
        const std::string secret = read_secret_file(file.path());
        require(!secret.empty() && input.find(secret) != std::string_view::npos, "a secret is a part of its file");
        require(!secret.ends_with('\n') && !secret.ends_with('\r'), "a secret has no line ending");
      });
      return accepts<std::invalid_argument>([&] { check_credentials_file(file.path()); });
    },
    [] {
      return Seeds{"\uFEFF-----BEGIN NATS USER JWT-----\r\neyJ0.eyJq.c2ln\r\n------END NATS USER JWT------\r\n\r\nSU" +
                   std::string(56, 'A') + "\r\n"};
    });

const Registration group_messages(
    "group-messages",
    [](std::string_view input) {
      const bool as_command = accepts([&] { encode(blockmgr::decode_command(input)); });
      return accepts([&] { encode(blockmgr::decode_report(input)); }) || as_command;
    },
    [] {
      const BlockKey some_block{SequenceHash{5}, LocalHash{6}};
      return Seeds{encode(blockmgr::Command{.id = 1, .order = {.blocks = {{BlockId{1}, BlockId{2}, some_block}}}}),
                   encode(blockmgr::Report{
                       .group = "g", .ranks = 2, .result = {{0}, "full"}, .saved = {{BlockId{1}, some_block}}})};
    });

}  // namespace
}  // namespace kvatlas::fuzz
