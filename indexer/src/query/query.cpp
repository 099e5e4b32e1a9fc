#include "indexer/query/query.hpp"

#include <fmt/compile.h>

#include <algorithm>

#include "base/json_text.hpp"
#include "indexer/query/json_body.hpp"

namespace kvatlas::api {
namespace {

std::shared_ptr<const Pool> find_pool(const Catalog& catalog, const JsonBody& body, const QueryOptions& options) {
  const std::string_view model = body.required_text("model_name");
  const std::string_view group = options.tenant.group_or(body.text("routing_group", "default"));
  if (auto pool = catalog.pool(model, group)) return pool;
  if (options.unknown_models != nullptr) options.unknown_models->note(model, group, Clock::now());
  throw RequestError(404, describe_unknown_model(catalog, model, group, options.tenant.own_group_only));
}

void check_size(std::string_view name, std::size_t size, const QueryOptions& options) {
  if (size <= options.max_tokens) return;
  throw RequestError(413,
                     fmt::format("{} has {} entries; the limit is {} (--max-tokens)", name, size, options.max_tokens));
}

std::uint64_t tokens_of(const Overlap& overlap, std::uint32_t blocks) {
  return std::uint64_t{blocks} * overlap.block_size;
}

std::string_view view(const fmt::memory_buffer& buffer) { return {buffer.data(), buffer.size()}; }

/// Formatted directly: with a shared system prompt every worker is in every reply, and building a JSON tree of them
/// would cost several times the lookup.
void write_scores(std::vector<Overlap> overlaps, std::string& reply) {
  std::ranges::sort(overlaps, [](const Overlap& a, const Overlap& b) {
    const int order = a.source->key().worker.compare(b.source->key().worker);
    return order != 0 ? order < 0 : a.source->key().dp_rank < b.source->key().dp_rank;
  });
  fmt::memory_buffer scores;
  fmt::memory_buffer instances;
  fmt::memory_buffer ranks;
  fmt::memory_buffer device_ranks;
  for (auto next = overlaps.begin(); next != overlaps.end();) {
    const std::string& worker = next->source->key().worker;
    std::uint64_t gpu = 0;
    std::uint64_t cpu = 0;
    std::uint64_t disk = 0;
    ranks.clear();
    device_ranks.clear();
    for (; next != overlaps.end() && next->source->key().worker == worker; ++next) {
      gpu = std::max(gpu, tokens_of(*next, next->device));
      cpu = std::max(cpu, tokens_of(*next, next->host));
      disk = std::max(disk, tokens_of(*next, next->disk));
      const std::size_t start = ranks.size();
      fmt::format_to(fmt::appender(ranks), FMT_COMPILE(",\"{}\":{}"), next->source->key().dp_rank,
                     tokens_of(*next, next->device));
      if (next->device > 0) device_ranks.append(view(ranks).substr(start));
    }
    if (disk == 0) continue;
    const std::string id = json_string(worker);
    if (gpu > 0) fmt::format_to(fmt::appender(scores), FMT_COMPILE(",{}:{{{}}}"), id, view(device_ranks).substr(1));
    fmt::format_to(fmt::appender(instances),
                   FMT_COMPILE(R"(,{}:{{"longest_matched":{},"gpu":{},"cpu":{},"disk":{},"dp":{{{}}}}})"), id, disk,
                   gpu, cpu, disk, view(ranks).substr(1));
  }
  const auto without_comma = [](const fmt::memory_buffer& list) { return view(list).substr(list.size() > 0 ? 1 : 0); };
  reply.assign(R"({"scores":{)").append(without_comma(scores));
  reply.append(R"(},"frequencies":[],"instances":{)").append(without_comma(instances)).append("}}");
}

template <typename Answer>
int answer_or_refuse(std::string_view text, std::string& reply, Answer answer) {
  try {
    answer(JsonBody(text));
    return 200;
  } catch (const RequestError& error) {
    reply = fmt::format(R"({{"error":{}}})", json_string(error.what()));
    return error.status();
  }
}

}  // namespace

void Tenant::check_may_send_hashes() const {
  if (salt.empty()) return;
  throw RequestError(400, "the tenant's salt (--salt-header) cannot be applied to block_hashes; send token_ids");
}

int answer_query(const Catalog& catalog, std::string_view text, std::string& reply, const QueryOptions& options) {
  return answer_or_refuse(text, reply, [&](const JsonBody& body) {
    body.require("token_ids");
    const auto tokens = body.tokens();
    check_size("token_ids", tokens.size(), options);
    const HashSeed seed = hash_seed(body.text("lora_name"), options.tenant.salt_or(body.text("cache_salt")));
    const auto pool = find_pool(catalog, body, options);
    write_scores(pool->match(tokens, seed), reply);
  });
}

int answer_query_by_hash(const Catalog& catalog, std::string_view text, std::string& reply,
                         const QueryOptions& options) {
  return answer_or_refuse(text, reply, [&](const JsonBody& body) {
    body.require("block_hashes");
    options.tenant.check_may_send_hashes();
    const auto hashes = body.hashes("block_hashes", options.max_tokens);
    if (!body.text("cache_salt").empty()) {
      throw RequestError(400, "cache_salt cannot be applied to hashes; hash the tokens with it, and leave it out here");
    }
    const auto pool = find_pool(catalog, body, options);
    write_scores(pool->match(hashes), reply);
  });
}

}  // namespace kvatlas::api
