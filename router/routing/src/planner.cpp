#include "routing/planner.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "eligibility.hpp"

namespace kvatlas {
namespace {

Prompt make_prompt(const Pool& pool, const Query& query, std::string_view adapter) {
  if (query.prompt != nullptr) return *query.prompt;
  const HashSeed seed = hash_seed(adapter, query.cache_salt);
  if (!query.tokens.empty()) return token_prompt(pool, query.tokens, seed, query.images);
  if (!query.hashes.empty() || query.length > 0) {
    return hash_prompt(pool, {query.hashes.begin(), query.hashes.end()}, query.length);
  }
  return query.text.empty() ? Prompt{} : text_prompt(query.text, seed);
}

Choice refusal(int status, std::string text) { return {.status = status, .refusal = std::move(text)}; }

}  // namespace

std::optional<Held> Choice::held() const {
  if (decision.hold == Hold::none) return std::nullopt;
  const SourceKey& key = pool->sources.front().key();
  return Held{decision.hold, {key.model, key.routing_group}};
}

Choice Planner::survey(const Query& query, Time now) const {
  if (const std::size_t size = std::max<std::size_t>(query.tokens.size(), query.length); size > options_.max_tokens) {
    return refusal(413,
                   fmt::format("the prompt has {} tokens; the limit is {} (--max-tokens)", size, options_.max_tokens));
  }
  Choice choice{.view = fleet_.view()};
  const Naming naming = resolve_name(*choice.view, query);
  choice.pool = naming.pool;
  if (choice.pool == nullptr) {
    // A gateway retries a 503, and an empty fleet is the one case in which the name is not in doubt.
    const bool unavailable = query.model.empty() || (query.needs_url && choice.view->sources.empty());
    return refusal(unavailable ? 503 : 404,
                   describe_unknown_model(fleet_.catalog(), query.model, query.routing_group, query.own_group_only));
  }
  choice.prompt = make_prompt(*choice.pool->index, query, naming.adapter);
  if (!query.cache_salt.empty()) choice.prompt.unsalted_seed = hash_seed(naming.adapter, {});
  choice.candidates = find_candidates(*choice.pool->index, choice.prompt);
  choice.refusal = rule_out(naming, query, choice.prompt, choice.candidates, now);
  if (!choice.refusal.empty()) choice.status = query.worker.empty() ? 503 : 404;
  return choice;
}

Choice Planner::prepare(const Query& query, Time now) const {
  Choice choice = survey(query, now);
  if (choice.pool == nullptr && choice.status != 413 && options_.unknown_models != nullptr && !query.model.empty()) {
    options_.unknown_models->note(query.model, query.routing_group, now);
  }
  return choice;
}

void Planner::conclude(const Query& query, Decision decision, Choice& choice) const {
  choice.decision = std::move(decision);
  if (choice.decision.hold != Hold::none) {
    choice.status = 429;
    return;
  }
  choice.source = &choice.pool->sources[choice.decision.candidate];
  if (options_.on_choice) options_.on_choice(query, choice);
}

Choice Planner::select(const Query& query, Time now) {
  Choice choice = prepare(query, now);
  if (choice.status != 200) return choice;
  conclude(query, selector_.select(choice.prompt, choice.candidates, now, query.options).value(), choice);
  return choice;
}

Choice Planner::route(const Query& query, Time now) {
  Choice choice = prepare(query, now);
  if (choice.status != 200) return choice;
  Routed routed = selector_.route(choice.prompt, choice.candidates, now, query.options).value();
  choice.reservation = std::move(routed.reservation);
  choice.fetch = std::move(routed.fetch);
  conclude(query, std::move(routed.decision), choice);
  return choice;
}

Choice Planner::reserve(std::string_view id, const Query& query, Time now) {
  Choice choice = prepare(query, now);
  if (choice.status != 200) return choice;
  conclude(query, selector_.reserve(id, choice.prompt, choice.candidates, now, query.options).value(), choice);
  return choice;
}

}  // namespace kvatlas
