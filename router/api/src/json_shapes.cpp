#include "api/json_shapes.hpp"

namespace kvatlas::api {

Json worker_id_json(const FleetSource& source) {
  const std::string& id = source.key().worker;
  if (!source.integer_id) return id;
  return id.starts_with('-') ? Json(std::stoll(id)) : Json(std::stoull(id));
}

void put_source(Json& object, const FleetSource& source) {
  object["model_name"] = source.key().model;
  object["routing_group"] = source.key().routing_group;
  object["worker_id"] = worker_id_json(source);
  object["dp_rank"] = source.key().dp_rank;
}

void put_load(Json& object, const Load& load) {
  object["active_requests"] = load.requests;
  object["active_prefill_tokens"] = load.prefill_tokens;
  object["active_decode_blocks"] = load.decode_blocks;
}

void put_decision(Json& object, const Decision& decision) {
  object["isl_tokens"] = decision.prompt_tokens;
  object["cached_tokens"] = decision.cached_tokens;
  object["provisional_tokens"] = decision.provisional_tokens;
  if (decision.fetched_tokens > 0) object["fetched_tokens"] = decision.fetched_tokens;
  object["best_cached_tokens"] = decision.best_cached_tokens;
  object["effective_prefill_tokens"] = decision.effective_prefill_tokens;
  object["reason"] = decision.reason;
}

std::function<bool(const SourceKey&)> source_filter(const http::Request& request) {
  return [model = request.parameter("model_name"), group = request.parameter("routing_group")](const SourceKey& key) {
    return (!model || *model == key.model) && (!group || *group == key.routing_group);
  };
}

std::string decision_log_line(const Query& query, const Choice& choice) {
  Json line;
  line["version"] = 1;
  line["time_ms"] = unix_time() / std::chrono::milliseconds(1);
  line["request_id"] = query.options.request_id.substr(0, 256);
  line["text_only"] = choice.prompt.text_only;
  put_source(line, *choice.source);
  put_decision(line, choice.decision);
  return to_text(line) + '\n';
}

}  // namespace kvatlas::api
