#include "round.hpp"

#include <fmt/format.h>

#include <bit>
#include <kvatlas/events/hashing.hpp>
#include <msgpack/pack.hpp>
#include <msgpack/sbuffer.hpp>
#include <utility>

namespace kvatlas::bench {
namespace {

/// Writes batches as vLLM 0.35 does: events are maps, and each removal has one hash.
class BatchWriter {
 public:
  std::string write(const EngineStep& step, std::uint32_t block_size) {
    packer_.pack_array(3).pack_double(1772366400.25).pack_array(step.removed.size() + 1);
    for (const BlockName name : step.removed) {
      packer_.pack_map(4);
      field("type", "BlockRemoved");
      text("block_hashes").pack_array(1).pack_uint64(static_cast<std::uint64_t>(name));
      field("medium", "GPU");
      text("group_idx").pack_uint8(0);
    }
    write_store(step, block_size);
    packer_.pack_uint8(0);
    return {buffer_.data(), buffer_.size()};
  }

 private:
  using Packer = msgpack::packer<msgpack::sbuffer>;

  Packer& text(std::string_view value) {
    return packer_.pack_str(value.size()).pack_str_body(value.data(), value.size());
  }
  void field(std::string_view name, std::string_view value) {
    text(name);
    text(value);
  }

  void write_store(const EngineStep& step, std::uint32_t block_size) {
    // msgspec picks the header by the 15 fields that the class declares.
    buffer_.write("\xde\x00\x0b", 3);
    field("type", "BlockStored");
    text("block_hashes").pack_array(step.stored.size());
    for (const StoredBlock& block : step.stored) packer_.pack_uint64(static_cast<std::uint64_t>(block.name));
    text("parent_block_hash");
    step.parent ? packer_.pack_uint64(static_cast<std::uint64_t>(*step.parent)) : packer_.pack_nil();
    text("token_ids").pack_array(step.tokens.size());
    for (const Token token : step.tokens) packer_.pack_uint32(token);
    text("block_size").pack_uint32(block_size);
    text("lora_id").pack_nil();
    field("medium", "GPU");
    text("lora_name").pack_nil();
    text("extra_keys").pack_array(step.stored.size());
    for (std::size_t i = 0; i < step.stored.size(); ++i) packer_.pack_nil();
    text("group_idx").pack_uint8(0);
    field("kv_cache_spec_kind", "full_attention");
  }

  msgpack::sbuffer buffer_;
  Packer packer_{buffer_};
};

std::string query_body(std::span<const Token> tokens) {
  std::string body = R"({"model_name":"m","token_ids":[)";
  for (const Token token : tokens) {
    const fmt::format_int digits(token);
    body.append(digits.data(), digits.size()) += ',';
  }
  if (!tokens.empty()) body.pop_back();
  return body += "]}";
}

}  // namespace

std::vector<std::uint32_t> RoundBuilder::match(std::span<const LocalHash> prompt) const {
  std::vector<std::uint32_t> tokens(worker_count);
  std::uint64_t matching = ~std::uint64_t{0};
  // The stream names blocks by their sequence hashes. add() checks that it still does.
  const std::vector<SequenceHash> hashes = sequence_hashes(prompt);
  for (std::size_t block = 0; block < prompt.size() && matching != 0; ++block) {
    const auto holders = holders_.find(name_of(hashes[block]));
    matching &= holders != holders_.end() ? holders->second : 0;
    for (std::uint64_t rest = matching; rest != 0; rest &= rest - 1) tokens[std::countr_zero(rest)] += block_size_;
  }
  return tokens;
}

void RoundBuilder::add(const PlayedRequest& request) {
  const Query& query = round_.queries.emplace_back(Query{query_body(request.prompt), match(request.prompt_hashes)});
  for (std::uint32_t worker = 0; worker < worker_count && requests() == 1; ++worker) {
    if (query.expected_tokens[worker] != request.expected_blocks[worker] * block_size_) {
      throw std::logic_error("the benchmark's model and the stream's differ");
    }
  }
  round_.prompt_tokens += request.prompt.size();
  for (const EngineStep& step : request.steps) {
    add_message(request.worker, step);
    for (const BlockName name : step.removed) changes_.push_back({name, request.worker, false});
    for (const StoredBlock& block : step.stored) changes_.push_back({block.name, request.worker, true});
  }
}

void RoundBuilder::add_message(std::uint32_t worker, const EngineStep& step) {
  round_.messages.push_back({worker, BatchWriter().write(step, block_size_)});
  round_.events += step.removed.size() + 1;
  round_.blocks += step.removed.size() + step.stored.size();
}

Round RoundBuilder::finish() {
  // No prompt has a token this large.
  const std::vector<Token> tokens(block_size_, 4'000'000'000U + ++rounds_);
  const EngineStep marker{.stored = {{BlockName{rounds_}, {}}}, .tokens = tokens};
  for (std::uint32_t worker = 0; worker < worker_count; ++worker) add_message(worker, marker);
  round_.marker = {query_body(tokens), std::vector<std::uint32_t>(worker_count, block_size_)};

  for (const Change& change : std::exchange(changes_, {})) {
    std::uint64_t& holders = holders_[change.name];
    const std::uint64_t bit = std::uint64_t{1} << change.worker;
    holders = change.stored ? holders | bit : holders & ~bit;
    if (holders == 0) holders_.erase(change.name);
  }
  return std::exchange(round_, {});
}

}  // namespace kvatlas::bench
