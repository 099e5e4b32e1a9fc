#include "indexer/query/query.hpp"

#include <fmt/compile.h>

#include <algorithm>
#include <utility>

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

/// Calls `write(out, ranks)` for each worker's overlaps, and puts commas between the results that are not empty.
template <typename Write>
char* write_workers(char* out, std::span<const Overlap> overlaps, Write write) {
  const char* const start = out;
  while (!overlaps.empty()) {
    const auto is_other = [&](const Overlap& each) {
      return each.source->key().worker != overlaps[0].source->key().worker;
    };
    const auto ranks =
        static_cast<std::size_t>(std::find_if(overlaps.begin() + 1, overlaps.end(), is_other) - overlaps.begin());
    *out = ',';
    char* const first = out == start ? out : out + 1;
    if (char* const end = write(first, overlaps.first(ranks)); end != first) out = end;
    overlaps = overlaps.subspan(ranks);
  }
  return out;
}

/// Writes an object of the tokens that each rank has on its device, for those that have at least `least_blocks`.
char* write_ranks(char* out, std::span<const Overlap> ranks, std::uint32_t least_blocks) {
  char separator = '{';
  for (const Overlap& rank : ranks) {
    if (rank.device < least_blocks) continue;
    out = fmt::format_to(out, FMT_COMPILE("{}\"{}\":{}"), std::exchange(separator, ','), rank.source->key().dp_rank,
                         tokens_of(rank, rank.device));
  }
  *out++ = '}';
  return out;
}

std::uint64_t most_tokens(std::span<const Overlap> ranks, std::uint32_t Overlap::* tier) {
  std::uint64_t most = 0;
  for (const Overlap& rank : ranks) most = std::max(most, tokens_of(rank, rank.*tier));
  return most;
}

char* write_score(char* out, std::span<const Overlap> ranks) {
  if (most_tokens(ranks, &Overlap::device) == 0) return out;
  return write_ranks(fmt::format_to(out, FMT_COMPILE("{}:"), json_string(ranks[0].source->key().worker)), ranks, 1);
}

char* write_instance(char* out, std::span<const Overlap> ranks) {
  const std::uint64_t disk = most_tokens(ranks, &Overlap::disk);
  if (disk == 0) return out;
  out = fmt::format_to(out, FMT_COMPILE(R"({}:{{"longest_matched":{},"gpu":{},"cpu":{},"disk":{},"dp":)"),
                       json_string(ranks[0].source->key().worker), disk, most_tokens(ranks, &Overlap::device),
                       most_tokens(ranks, &Overlap::host), disk);
  out = write_ranks(out, ranks, 0);
  *out++ = '}';
  return out;
}

/// Formatted directly: with a shared system prompt every worker is in every reply, and building a JSON tree of them
/// would cost several times the lookup.
void write_scores(std::vector<Overlap> overlaps, std::string& reply) {
  std::ranges::sort(overlaps, [](const Overlap& a, const Overlap& b) {
    const int order = a.source->key().worker.compare(b.source->key().worker);
    return order != 0 ? order < 0 : a.source->key().dp_rank < b.source->key().dp_rank;
  });
  // An id is written twice, and a byte of it may become six. The rest of a rank's two entries takes at most 230 bytes.
  std::size_t room = 64;
  for (const Overlap& overlap : overlaps) room += 12 * overlap.source->key().worker.size() + 256;
  const auto buffer = std::make_unique_for_overwrite<char[]>(room);
  char* out = write_workers(fmt::format_to(buffer.get(), FMT_COMPILE(R"({{"scores":{{)")), overlaps, write_score);
  out = write_workers(fmt::format_to(out, FMT_COMPILE(R"(}},"frequencies":[],"instances":{{)")), overlaps,
                      write_instance);
  reply.assign(buffer.get(), fmt::format_to(out, FMT_COMPILE("}}}}")));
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
