#include "round.hpp"

#include <fmt/format.h>

#include <bit>
#include <kvatlas/events/hashing.hpp>
#include <utility>

#include "vllm_batch.hpp"

namespace kvatlas::bench {
namespace {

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
  for (std::uint32_t worker = 0; worker < request.expected_blocks.size() && requests() == 1; ++worker) {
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
