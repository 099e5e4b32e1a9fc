#include "routing/planner.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas {
namespace {

/// Why a source cannot have a request, in the order in which it is asked.
enum class Obstacle : std::uint8_t { other_worker, no_url, drained, unhealthy, unchecked, no_adapter, tried, none };

constexpr std::array obstacle_texts{"not the one asked for",
                                    "without a URL (give `url` when registering, or --url to the relay)",
                                    "drained",
                                    "failing health checks",
                                    "waiting for a first health check",
                                    "without the adapter",
                                    "already tried"};

Obstacle find_obstacle(const FleetSource& source, const FleetPool& pool, const Query& query, std::string_view adapter) {
  if (!query.worker.empty()) {
    // The caller has sent the request there already, so its load counts whatever the source's state.
    const bool asked =
        source.key().worker == query.worker && query.dp_rank.value_or(source.key().dp_rank) == source.key().dp_rank;
    return asked ? Obstacle::none : Obstacle::other_worker;
  }
  if (query.needs_url && !source.address) return Obstacle::no_url;
  if (source.drain.drained) return Obstacle::drained;
  if (source.unhealthy()) return Obstacle::unhealthy;
  if (source.awaits_check) return Obstacle::unchecked;
  // A source whose adapters are unknown is given a chance only while no other lists this one.
  if (!adapter.empty() && (source.adapters ? !source.adapters->contains(adapter) : pool.adapters.contains(adapter))) {
    return Obstacle::no_adapter;
  }
  if (std::ranges::find(query.excluded_urls, source.url) != query.excluded_urls.end()) return Obstacle::tried;
  return Obstacle::none;
}

/// Sets `adapter` if the query's model is the name of one.
const FleetPool* find_pool(const FleetView& view, const Query& query, std::string_view& adapter) {
  if (const FleetPool* pool = view.pool(query.model, query.routing_group)) return pool;
  const auto group = view.groups.find(query.routing_group);
  if (group == view.groups.end()) return nullptr;
  for (const auto& [model, pool] : group->second) {
    const auto usable = [&query, &each = pool](const FleetSource& source) {
      return find_obstacle(source, each, query, {}) == Obstacle::none;
    };
    if (query.model.empty() && std::ranges::any_of(pool.sources, usable)) return &pool;
    if (pool.adapters.contains(query.model)) {
      adapter = query.model;
      return &pool;
    }
  }
  return query.model.empty() ? &group->second.begin()->second : nullptr;
}

Prompt make_prompt(const Pool& pool, const Query& query, std::string_view adapter) {
  if (query.prompt != nullptr) return *query.prompt;
  const HashSeed seed = hash_seed(adapter, query.cache_salt);
  if (!query.tokens.empty()) return token_prompt(pool, query.tokens, seed);
  if (!query.hashes.empty() || query.length > 0) {
    return hash_prompt(pool, {query.hashes.begin(), query.hashes.end()}, query.length);
  }
  return query.text.empty() ? Prompt{} : text_prompt(query.text, seed);
}

/// Clears `eligible` where it must be, and returns why nobody is left, or nothing if somebody is.
std::string rule_out(const FleetPool& pool, const Query& query, std::string_view adapter,
                     std::span<Candidate> candidates) {
  std::array<std::size_t, obstacle_texts.size() + 1> counts{};
  std::size_t heard = 0;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    const Obstacle obstacle = find_obstacle(pool.sources[i], pool, query, adapter);
    ++counts.at(static_cast<std::size_t>(obstacle));
    candidates[i].eligible = obstacle == Obstacle::none;
    if (candidates[i].eligible && !candidates[i].vitals.silent) ++heard;
  }

  // When all fall silent together, the fault is more likely in the events' path than in every engine.
  std::size_t silent = 0;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    Candidate& candidate = candidates[i];
    const FleetSource& source = pool.sources[i];
    const bool spared = !query.worker.empty() || (heard == 0 && source.health == Health::passing);
    if (candidate.eligible && candidate.vitals.silent && !spared) {
      candidate.eligible = false;
      ++silent;
    }
    candidate.vitals.silent = candidate.vitals.silent || source.feed_cut;
  }
  if (counts.back() > silent) return {};

  std::string why = silent > 0 ? fmt::format("{} silent", silent) : "";
  for (std::size_t i = 0; i < obstacle_texts.size(); ++i) {
    if (counts.at(i) > 0) why += fmt::format("{}{} {}", why.empty() ? "" : ", ", counts.at(i), obstacle_texts.at(i));
  }
  return fmt::format("no worker of model \"{}\" can take the request{}: {}", pool.sources.front().key().model,
                     adapter.empty() ? "" : fmt::format(" for adapter \"{:.512}\"", adapter), why);
}

Choice refusal(int status, std::string text) { return {.status = status, .refusal = std::move(text)}; }

}  // namespace

Choice Planner::survey(const Query& query, Time now) const {
  if (const std::size_t size = std::max<std::size_t>(query.tokens.size(), query.length); size > options_.max_tokens) {
    return refusal(413,
                   fmt::format("the prompt has {} tokens; the limit is {} (--max-tokens)", size, options_.max_tokens));
  }
  Choice choice{.view = fleet_.view()};
  std::string_view adapter = query.lora_name;
  choice.pool = find_pool(*choice.view, query, adapter);
  if (choice.pool == nullptr) {
    if (options_.unknown_models != nullptr && !query.model.empty()) {
      options_.unknown_models->note(query.model, query.routing_group, now);
    }
    // A gateway retries a 503, and an empty fleet is the one case in which the name is not in doubt.
    const bool unavailable = query.model.empty() || (query.needs_url && choice.view->sources.empty());
    return refusal(unavailable ? 503 : 404,
                   describe_unknown_model(fleet_.catalog(), query.model, query.routing_group, query.own_group_only));
  }
  choice.prompt = make_prompt(*choice.pool->index, query, adapter);
  choice.candidates = find_candidates(*choice.pool->index, choice.prompt);
  choice.refusal = rule_out(*choice.pool, query, adapter, choice.candidates);
  if (!choice.refusal.empty()) choice.status = query.worker.empty() ? 503 : 404;
  return choice;
}

void Planner::complete_usage(Usage& usage, const std::string& url) {
  constexpr std::size_t max_reporting_urls = 65536;
  if (!usage.prompt_tokens) return;
  const std::lock_guard lock(mutex_);
  if (usage.cached_tokens) {
    if (reporting_urls_.size() >= max_reporting_urls) reporting_urls_.clear();
    reporting_urls_.insert(url);
  } else if (reporting_urls_.contains(url)) {
    usage.cached_tokens = 0;
  }
}

void Planner::conclude(const Query& query, Decision decision, Choice& choice) const {
  choice.source = &choice.pool->sources[decision.candidate];
  choice.decision = std::move(decision);
  if (options_.on_choice) options_.on_choice(query, choice);
}

Choice Planner::select(const Query& query, Time now) {
  Choice choice = survey(query, now);
  if (choice.status != 200) return choice;
  conclude(query, selector_.select(choice.prompt, choice.candidates, now, query.options).value(), choice);
  return choice;
}

Choice Planner::route(const Query& query, Time now) {
  Choice choice = survey(query, now);
  if (choice.status != 200) return choice;
  Routed routed = selector_.route(choice.prompt, choice.candidates, now, query.options).value();
  choice.reservation = std::move(routed.reservation);
  conclude(query, std::move(routed.decision), choice);
  return choice;
}

Choice Planner::reserve(std::string_view id, const Query& query, Time now) {
  Choice choice = survey(query, now);
  if (choice.status != 200) return choice;
  conclude(query, selector_.reserve(id, choice.prompt, choice.candidates, now, query.options).value(), choice);
  return choice;
}

}  // namespace kvatlas
