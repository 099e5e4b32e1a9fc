// Answers /query and /query_by_hash, with no HTTP types. Both are thread-safe.
#pragma once

#include "base/json_text.hpp"
#include "indexer/query/unknown_models.hpp"

namespace kvatlas::api {

struct QueryOptions {
  std::size_t max_tokens = SIZE_MAX;
  /// If set, it is told of queries for a model that no worker has.
  UnknownModels* unknown_models = nullptr;
};

/// Each replaces `reply` with one line of JSON, the scores or {"error": ...}, and returns the HTTP status.
/// `body` must be followed by 64 readable bytes (json_padding).
int answer_query(const Catalog& catalog, std::string_view body, std::string& reply, const QueryOptions& options = {});
int answer_query_by_hash(const Catalog& catalog, std::string_view body, std::string& reply,
                         const QueryOptions& options = {});

}  // namespace kvatlas::api
