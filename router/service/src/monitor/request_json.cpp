// This runs for every request on its event loop, so it writes text and builds no tree.

#include "request_json.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/json_text.hpp"
#include "routing/fleet.hpp"
#include "service/monitor/report.hpp"

namespace kvatlas {
namespace {

constexpr int format_version = 1;

/// Writes one object's fields. The object ends with the writer.
class ObjectWriter {
 public:
  explicit ObjectWriter(std::string& out) : out_(out) { out_ += '{'; }
  ~ObjectWriter() { out_ += '}'; }

  /// Starts a field. The caller appends its value to the result.
  std::string& field(std::string_view name) {
    if (out_.back() != '{') out_ += ',';
    return out_.append(1, '"').append(name).append("\":");
  }

  void null(std::string_view name) { field(name) += "null"; }
  void truth(std::string_view name, bool value) { field(name) += value ? "true" : "false"; }
  /// An empty text is written as null.
  void text(std::string_view name, std::string_view value) {
    field(name) += value.empty() ? "null" : json_string(value);
  }
  void number(std::string_view name, std::optional<std::int64_t> value) {
    field(name) += value ? fmt::format_int(*value).c_str() : "null";
  }
  void milliseconds(std::string_view name, std::optional<Duration> value) {
    if (!value) return null(name);
    const auto microseconds = std::max<std::int64_t>(*value / std::chrono::microseconds(1), 0);
    fmt::format_to(std::back_inserter(field(name)), "{}.{:03}", microseconds / 1000, microseconds % 1000);
  }

 private:
  std::string& out_;
};

/// A record tells the form of its last worker's id only. The other workers of its model are taken to be alike.
void put_worker(ObjectWriter& json, const SourceKey& key, const RequestRecord& record) {
  json.field("worker_id") +=
      record.integer_id && is_canonical_integer(key.worker) ? key.worker : json_string(key.worker);
  json.number("dp_rank", key.dp_rank);
}

/// The record's error may repeat the text of a failed attempt, so it is shown only if all of those may be.
std::string error_of(const RequestRecord& record, Audience audience) {
  if (!has_failed(record)) return {};
  const auto quotable = [&](const FailedAttempt& attempt) { return may_quote(attempt.failure, audience); };
  if (!std::ranges::all_of(record.failed_attempts, quotable)) {
    return failure_text(record.failed_attempts.back().failure, audience);
  }
  return record.error.empty() ? fmt::format("status {}", record.status) : record.error;
}

void put_choice(ObjectWriter& json, const RequestRecord& record) {
  if (!record.source) {
    for (const char* name : {"model_name", "routing_group", "worker_id", "dp_rank", "reason", "text_only",
                             "prompt_tokens", "predicted_cached_tokens"}) {
      json.null(name);
    }
    return;
  }
  json.text("model_name", record.source->model);
  json.text("routing_group", record.source->routing_group);
  put_worker(json, *record.source, record);
  json.text("reason", record.decision.reason);
  json.truth("text_only", record.text_only);
  json.number("prompt_tokens", record.usage.prompt_tokens.value_or(record.decision.prompt_tokens));
  json.number("predicted_cached_tokens", record.decision.cached_tokens);
}

/// These two fields are left out where they do not apply.
void put_helpers(ObjectWriter& json, const RequestRecord& record) {
  if (record.prefill_source) {
    ObjectWriter prefill(json.field("prefill"));
    put_worker(prefill, *record.prefill_source, record);
  }
  if (!record.fetch) return;
  const Fetch::Progress progress = record.fetch->progress();
  ObjectWriter fetch(json.field("fetch"));
  put_worker(fetch, record.fetch->source, record);
  fetch.text("outcome", progress.outcome());
  fetch.number("ordered_tokens", record.fetch->tokens);
  fetch.number("tokens", std::int64_t{progress.result.value_or(FetchResult{}).blocks} * record.fetch->block_size);
  fetch.milliseconds("took_ms", progress.result ? std::optional(progress.result->took) : std::nullopt);
}

void put_miss(ObjectWriter& json, const RequestRecord& record) {
  const Traffic& traffic = record.hit.traffic;
  const bool missed = traffic.cached_tokens < traffic.prompt_tokens;
  json.text("miss_cause", missed ? to_string(main_miss_cause(traffic).value_or(MissCause::never_seen)) : "");
  {
    ObjectWriter causes(json.field("missed_tokens"));
    for (std::size_t cause = 0; cause < miss_cause_count; ++cause) {
      const auto tokens = static_cast<std::int64_t>(traffic.missed_tokens.at(cause));
      if (tokens > 0) causes.number(to_string(static_cast<MissCause>(cause)), tokens);
    }
  }
  const std::optional<PassedOver>& passed = record.hit.passed_over;
  if (!passed) return json.null("passed_over");
  ObjectWriter holder(json.field("passed_over"));
  put_worker(holder, passed->source, record);
  holder.text("because", passed->because);
  holder.number("cached_tokens", passed->cached_tokens);
  holder.number("active_requests", static_cast<std::int64_t>(passed->load.requests));
}

void append_attempts(std::string& out, const RequestRecord& record, Audience audience) {
  out += '[';
  for (const FailedAttempt& attempt : record.failed_attempts) {
    if (out.back() != '[') out += ',';
    const Failure& failure = attempt.failure;
    ObjectWriter json(out);
    put_worker(json, attempt.source, record);
    json.text("cause", to_string(failure.kind));
    json.number("status", failure.status == 0 ? std::nullopt : std::optional(failure.status));
    json.text("error", failure_text(failure, audience));
    json.truth("retried", attempt.retried);
  }
  out += ']';
}

}  // namespace

void append_request_json(std::string& out, const FinishedRequest& request, Audience audience) {
  const RequestRecord& record = request.record;
  ObjectWriter json(out);
  json.number("version", format_version);
  json.number("time_ms", request.time_ms);
  json.text("request_id", record.request_id);
  json.text("path", record.path);
  json.number("status", record.status);
  json.text("outcome", has_failed(record) ? "failed" : record.client_left ? "client_left" : "ok");
  json.text("error", error_of(record, audience));
  json.truth("streamed", record.streamed);
  json.milliseconds("tokenizing_ms", record.tokenizing);
  json.milliseconds("routing_ms", record.routing);
  json.milliseconds("queue_ms", record.queued.value_or(Duration::zero()));
  json.milliseconds("ttft_ms", record.first_output);
  json.milliseconds("time_per_output_token_ms", time_per_output_token(record));
  json.milliseconds("total_ms", record.total);
  put_choice(json, record);
  json.number("reported_cached_tokens", record.usage.cached_tokens);
  json.number("output_tokens", record.usage.output_tokens);
  put_helpers(json, record);
  put_miss(json, record);
  json.text("prefix_hash", request.prefix_hash);
  append_attempts(json.field("failed_attempts"), record, audience);
}

}  // namespace kvatlas
