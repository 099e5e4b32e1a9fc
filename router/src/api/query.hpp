// /query and /query_by_hash, without a socket. Both are thread-safe.
#pragma once

#include "indexer/src/catalog.hpp"

namespace kvatlas::api {

/// Each replaces `reply` with one line of JSON, the scores or {"error": ...}, and returns the HTTP status.
/// `body` must be followed by 64 readable bytes (http::body_padding).
int answer_query(const Catalog& catalog, std::string_view body, std::string& reply);
int answer_query_by_hash(const Catalog& catalog, std::string_view body, std::string& reply);

}  // namespace kvatlas::api
