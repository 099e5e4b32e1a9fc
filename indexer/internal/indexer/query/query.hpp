// Answers /query and /query_by_hash, with no HTTP types. Both are thread-safe.
#pragma once

#include "base/json_text.hpp"
#include "indexer/query/unknown_models.hpp"

namespace kvatlas::api {

/// What a gateway's trusted headers say about a request. It overrides whatever the body says.
struct Tenant {
  /// Each is empty if no header gave it.
  std::string_view routing_group;
  std::string salt;
  /// Routing groups belong to tenants, so a reply must not name another group or its models.
  bool own_group_only = false;

  std::string_view group_or(std::string_view asked) const { return routing_group.empty() ? asked : routing_group; }
  std::string_view salt_or(std::string_view asked) const { return salt.empty() ? asked : salt; }
  /// Throws RequestError if the tenant has a salt, since nobody can tell which salt a client's hashes were made with.
  void check_may_send_hashes() const;
};

struct QueryOptions {
  std::size_t max_tokens = SIZE_MAX;
  /// If set, it is told of queries for a model that no worker has.
  UnknownModels* unknown_models = nullptr;
  Tenant tenant;
};

/// Each replaces `reply` with one line of JSON, the scores or {"error": ...}, and returns the HTTP status.
/// `body` must be followed by 64 readable bytes (json_padding).
int answer_query(const Catalog& catalog, std::string_view body, std::string& reply, const QueryOptions& options = {});
int answer_query_by_hash(const Catalog& catalog, std::string_view body, std::string& reply,
                         const QueryOptions& options = {});

}  // namespace kvatlas::api
