// Reads a whole trace, and settles what its lines leave open.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/decode_error.hpp"
#include "base/log.hpp"
#include "id_size.hpp"
#include "sessions.hpp"

namespace kvatlas {
namespace {

/// Ten years, which keeps a simulated clock within its range.
constexpr double max_span_ms = 3.2e11;
/// For a trace in which no request has an output length.
constexpr std::uint32_t usual_output_length = 200;

std::string_view name_of(Dialect dialect) {
  constexpr std::string_view names[] = {"Mooncake", "AIPerf", "Qwen-Bailian", "Dynamo", "kvatlas"};
  return names[static_cast<std::size_t>(dialect)];
}

/// Whether this could be the start of an object, with or without another line run into it.
bool looks_torn(std::string_view text) {
  return text.starts_with('{') && std::ranges::count(text, '{') > std::ranges::count(text, '}');
}

class Reading {
 public:
  explicit Reading(const std::string& path) : reader_(path) {}

  TraceFile run() {
    read_lines();
    const Dialect dialect = std::ranges::max_element(lines_, {}, &TraceLine::dialect)->dialect;
    file_.dialect = name_of(dialect);
    // A router that is killed in the middle of a line, and started again, leaves a torn line inside its trace.
    for (const std::uint64_t number : torn_lines_) {
      if (dialect != Dialect::kvatlas) refuse(number, "it is not JSON");
      warn_of_torn_line(number);
    }
    settle_ids();
    settle_timestamps();
    settle_outputs();
    link_sessions(lines_, file_);
    settle_block_ids();

    file_.requests.reserve(lines_.size());
    for (TraceLine& line : lines_) file_.requests.push_back(std::move(line.request));
    put_in_order(file_.requests);
    check_span();
    for (const std::string& assumption : file_.assumptions) log::warn("{}: {}", reader_.name(), assumption);
    return std::move(file_);
  }

 private:
  [[noreturn]] void refuse(std::uint64_t line_number, std::string_view why) const {
    throw DecodeError(fmt::format("{}: line {} is not a request of a trace: {}", reader_.name(), line_number, why));
  }

  void warn_of_torn_line(std::uint64_t number) const {
    log::warn("{}: line {} is cut short and was left out", reader_.name(), number);
  }

  /// Adds a sentence such as "3 of 10 requests have no ...", unless the count is 0.
  void assume(std::ptrdiff_t count, std::string_view what) {
    if (count == 0) return;
    file_.assumptions.push_back(
        fmt::format("{} of {} requests {} {}", count, lines_.size(), count == 1 ? "has" : "have", what));
  }

  void read_lines() {
    using enum TraceLineParser::Result;
    TraceLineParser parser;
    TraceLine line;
    std::size_t without_replay = 0;
    while (const std::optional<Line> text = reader_.next()) {
      TraceLineParser::Result result{};
      try {
        result = parser.parse(*text, line);
      } catch (const DecodeError& error) {
        refuse(text->number, error.what());
      }
      if (result == request) lines_.push_back(std::move(line));
      without_replay += result == request_without_replay;
      if (result != not_json) continue;
      if (lines_.empty() || !(text->unterminated || looks_torn(text->text))) refuse(text->number, "it is not JSON");
      text->unterminated ? warn_of_torn_line(text->number) : torn_lines_.push_back(text->number);
    }
    if (lines_.empty()) {
      throw DecodeError(fmt::format("{} holds no requests{}", reader_.name(),
                                    without_replay > 0 ? " with the prompt's hashes in \"replay\"" : ""));
    }
    if (without_replay > 0) {
      file_.assumptions.push_back(
          fmt::format("Requests without the prompt's hashes in \"replay\" were left out: {}.", without_replay));
    }
  }

  void settle_ids() {
    id_tokens_ = find_id_tokens(lines_);
    for (TraceLine& line : lines_) {
      if (line.request.id_tokens == 0) line.request.id_tokens = id_tokens_;
      try {
        fit_ids(line);
      } catch (const DecodeError& error) {
        refuse(line.number, error.what());
      }
    }
    assume(std::ranges::count(lines_, false, &TraceLine::has_ids),
           "no hash ids. They are taken to share nothing with other sessions.");
  }

  void settle_timestamps() {
    // Qwen-Bailian counts in seconds. A copy with Mooncake's ids and whole numbers has been converted to its units too.
    const bool is_converted =
        id_tokens_ == trace_block_tokens && std::ranges::all_of(lines_, [](const TraceLine& line) {
          return line.request.timestamp_ms == std::floor(line.request.timestamp_ms);
        });
    const bool has_timestamps = std::ranges::any_of(lines_, &TraceLine::has_timestamp);
    for (TraceLine& line : lines_) {
      if (line.dialect == Dialect::bailian && !is_converted) line.request.timestamp_ms *= 1000;
      if (has_timestamps && !line.has_timestamp && !line.session) {
        refuse(line.number, "it has no \"timestamp\", though other lines do");
      }
    }
    if (!has_timestamps) {
      file_.assumptions.emplace_back(
          "The trace has no timestamps, so its lines are taken to be in the order of arrival.");
    }
  }

  void settle_outputs() {
    std::uint64_t known = 0;
    std::uint64_t tokens = 0;
    for (const TraceLine& line : lines_) {
      known += line.has_output_length;
      if (line.has_output_length) tokens += line.request.output_length;
    }
    const auto assumed = known > 0 ? static_cast<std::uint32_t>(tokens / known) : usual_output_length;
    for (TraceLine& line : lines_) {
      if (!line.has_output_length) line.request.output_length = assumed;
    }
    assume(
        std::ranges::count(lines_, false, &TraceLine::has_output_length),
        fmt::format("no output length. {} tokens are assumed{}.", assumed, known > 0 ? ", the mean of the rest" : ""));
  }

  /// A prompt with block ids would match none without them.
  void settle_block_ids() {
    const auto recorded = std::ranges::count(lines_, Dialect::kvatlas, &TraceLine::dialect);
    if (recorded == 0 || recorded == std::ssize(lines_)) return;
    for (TraceLine& line : lines_) {
      line.request.block_size = 0;
      line.request.block_ids = {};
    }
    assume(std::ssize(lines_) - recorded, "no block ids, so only the coarser hash ids are used for all of them.");
  }

  void check_span() const {
    std::unordered_map<std::uint64_t, double> ends_ms;
    for (const TraceRequest& request : file_.requests) {
      double& end_ms = ends_ms[request.session];
      end_ms = std::max(request.timestamp_ms, end_ms + request.delay_ms.value_or(0));
      if (end_ms > max_span_ms) {
        throw DecodeError(fmt::format("{} spans over ten years; its times must be milliseconds", reader_.name()));
      }
    }
  }

  LineReader reader_;
  std::vector<TraceLine> lines_;
  std::vector<std::uint64_t> torn_lines_;
  /// For the lines that state none.
  std::uint32_t id_tokens_ = 0;
  TraceFile file_;
};

}  // namespace

TraceFile read_trace_file(const std::string& path) { return Reading(path).run(); }

}  // namespace kvatlas
