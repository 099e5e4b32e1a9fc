#include "prefix_history.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <utility>

#include "base/line_reader.hpp"
#include "indexer/query/json_body.hpp"
#include "log_state.hpp"

namespace kvatlas::logs {
namespace {

/// Each is looked up again after every event.
constexpr std::size_t max_prefixes = 1000;

}  // namespace

PrefixHistory::PrefixHistory(const Catalog& catalog, const ReplayOptions& options,
                             std::function<void(const PrefixChange&)> report)
    : catalog_(catalog), report_(std::move(report)) {
  const std::string& prefixes = options.prefixes;
  if (KeyedPrefix::is_one(prefixes)) {
    sought_.emplace(prefixes, options.encrypt);
    return;
  }
  std::string place = "--prefix";
  try {
    std::error_code error;
    if (prefixes.find_first_not_of("0123456789, ") == std::string::npos && !std::filesystem::exists(prefixes, error)) {
      const std::string body = fmt::format(R"({{"token_ids":[{}]}}{:{}})", prefixes, "", LineReader::padding);
      add(std::string_view(body).substr(0, body.size() - LineReader::padding));
      return;
    }
    LineReader reader(prefixes);
    while (const auto line = reader.next()) {
      place = fmt::format("{}: line {}", reader.name(), line->number);
      add(line->text);
    }
  } catch (const RequestError& error) {
    throw std::invalid_argument(fmt::format("{}: {}", place, error.what()));
  }
  if (prefixes_.empty()) throw std::invalid_argument(fmt::format("{} holds no prefix", prefixes));
}

void PrefixHistory::add(std::string_view text) {
  if (prefixes_.size() == max_prefixes) {
    throw std::invalid_argument(fmt::format("--prefix follows {} prompts at most", max_prefixes));
  }
  const api::JsonBody body(text);
  Prefix& prefix = prefixes_.emplace_back();
  prefix.model = body.text("model_name");
  prefix.routing_group = body.text("routing_group");
  prefix.seed = hash_seed(body.text("lora_name"), body.text("cache_salt"));
  if (body.has("block_hashes")) {
    prefix.hashes = body.hashes("block_hashes");
  } else {
    const std::span<const Token> tokens = body.tokens();
    prefix.tokens.assign(tokens.begin(), tokens.end());
  }
}

void PrefixHistory::applied(const CatalogSource& source, const EventBatch& events) {
  if (sought_) {
    sought_->read_from(static_cast<std::uint64_t>(source.id()));
    events.play(*sought_);
    adopt_if_found();
  }
  compare(source, {});
}

void PrefixHistory::replaced(const CatalogSource& source) {
  if (sought_) {
    sought_->read_from(static_cast<std::uint64_t>(source.id()));
    source.dump(*sought_);
    adopt_if_found();
  }
  compare(source, "snapshot");
}

void PrefixHistory::adopt_if_found() {
  if (sought_->found().empty()) return;
  prefixes_.push_back({.hashes = sought_->found()});
  sought_.reset();
}

PrefixHistory::Tokens PrefixHistory::match(const Prefix& prefix, const CatalogSource& source) const {
  const SourceKey& key = source.key();
  if (!prefix.model.empty() && prefix.model != key.model && key.model != unnamed_model) return {};
  if (!prefix.routing_group.empty() && prefix.routing_group != key.routing_group) return {};
  const auto pool = catalog_.pool(key.model, key.routing_group);
  if (!pool) return {};
  for (const Overlap& overlap :
       prefix.tokens.empty() ? pool->match(prefix.hashes) : pool->match(prefix.tokens, prefix.seed)) {
    const std::uint64_t size = overlap.block_size;
    if (overlap.source == &source) return {overlap.device * size, overlap.host * size, overlap.disk * size};
  }
  return {};
}

void PrefixHistory::compare(const CatalogSource& source, std::string_view change) {
  for (std::size_t i = 0; i < prefixes_.size(); ++i) {
    Prefix& prefix = prefixes_[i];
    const Tokens now = match(prefix, source);
    const Tokens before = std::exchange(prefix.held[source.id()], now);
    if (source.closed()) prefix.held.erase(source.id());
    if (now == before) continue;
    report_({i + 1, source.key(), !change.empty() ? change : now > before ? "stored" : "removed", now});
  }
}

}  // namespace kvatlas::logs
