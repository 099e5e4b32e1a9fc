#include "routing/dispatcher.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas {
namespace {

/// Why a member cannot have a request, in the order in which it is asked.
enum class Obstacle : std::uint8_t { other_worker, no_url, drained, unhealthy, unchecked, no_adapter, tried, none };

constexpr std::array obstacle_texts{"not the one asked for",
                                    "without a URL (give `url` when registering, or --url to the relay)",
                                    "drained",
                                    "failing health checks",
                                    "waiting for a first health check",
                                    "without the adapter",
                                    "already tried"};

Obstacle find_obstacle(const Member& member, const Team& team, const Query& query, std::string_view adapter) {
  if (!query.worker.empty()) {
    // The caller has sent the request there already, so its load counts whatever the member's state.
    const bool asked =
        member.key().worker == query.worker && query.dp_rank.value_or(member.key().dp_rank) == member.key().dp_rank;
    return asked ? Obstacle::none : Obstacle::other_worker;
  }
  if (query.needs_url && !member.address) return Obstacle::no_url;
  if (member.drain.drained) return Obstacle::drained;
  if (member.health == Health::failing) return Obstacle::unhealthy;
  if (member.awaits_check) return Obstacle::unchecked;
  // A member whose adapters are unknown is given a chance only while no other lists this one.
  if (!adapter.empty() && (member.adapters ? !member.adapters->contains(adapter) : team.adapters.contains(adapter))) {
    return Obstacle::no_adapter;
  }
  if (std::ranges::find(query.excluded_urls, member.url) != query.excluded_urls.end()) return Obstacle::tried;
  return Obstacle::none;
}

/// Sets `adapter` if the query's model is the name of one.
const Team* find_team(const FleetView& view, const Query& query, std::string_view& adapter) {
  if (const Team* team = view.team(query.model, query.routing_group)) return team;
  const auto group = view.groups.find(query.routing_group);
  if (group == view.groups.end()) return nullptr;
  for (const auto& [model, team] : group->second) {
    const auto usable = [&query, &each = team](const Member& member) {
      return find_obstacle(member, each, query, {}) == Obstacle::none;
    };
    if (query.model.empty() && std::ranges::any_of(team.members, usable)) return &team;
    if (team.adapters.contains(query.model)) {
      adapter = query.model;
      return &team;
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
std::string rule_out(const Team& team, const Query& query, std::string_view adapter, std::span<Candidate> candidates) {
  std::array<std::size_t, obstacle_texts.size() + 1> counts{};
  std::size_t heard = 0;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    const Obstacle obstacle = find_obstacle(team.members[i], team, query, adapter);
    ++counts.at(static_cast<std::size_t>(obstacle));
    candidates[i].eligible = obstacle == Obstacle::none;
    if (candidates[i].eligible && !candidates[i].vitals.silent) ++heard;
  }

  // When all fall silent together, the fault is more likely in the events' path than in every engine.
  std::size_t silent = 0;
  for (std::size_t i = 0; i < candidates.size(); ++i) {
    Candidate& candidate = candidates[i];
    const Member& member = team.members[i];
    const bool spared = !query.worker.empty() || (heard == 0 && member.health == Health::passing);
    if (candidate.eligible && candidate.vitals.silent && !spared) {
      candidate.eligible = false;
      ++silent;
    }
    candidate.vitals.silent = candidate.vitals.silent || member.feed_cut;
  }
  if (counts.back() > silent) return {};

  std::string why = silent > 0 ? fmt::format("{} silent", silent) : "";
  for (std::size_t i = 0; i < obstacle_texts.size(); ++i) {
    if (counts.at(i) > 0) why += fmt::format("{}{} {}", why.empty() ? "" : ", ", counts.at(i), obstacle_texts.at(i));
  }
  return fmt::format("no worker of model \"{}\" can take the request{}: {}", team.members.front().key().model,
                     adapter.empty() ? "" : fmt::format(" for adapter \"{:.512}\"", adapter), why);
}

Choice refusal(int status, std::string text) { return {.status = status, .refusal = std::move(text)}; }

}  // namespace

Choice Dispatcher::survey(const Query& query) const {
  if (const std::size_t size = std::max<std::size_t>(query.tokens.size(), query.length); size > options_.max_tokens) {
    return refusal(413,
                   fmt::format("the prompt has {} tokens; the limit is {} (--max-tokens)", size, options_.max_tokens));
  }
  Choice choice{.view = fleet_.view()};
  std::string_view adapter = query.lora_name;
  choice.team = find_team(*choice.view, query, adapter);
  if (choice.team == nullptr) {
    if (options_.unknown_models != nullptr && !query.model.empty()) {
      options_.unknown_models->note(query.model, query.routing_group, Clock::now());
    }
    // A gateway retries a 503, and an empty fleet is the one case in which the name is not in doubt.
    const bool unavailable = query.model.empty() || (query.needs_url && choice.view->members.empty());
    return refusal(unavailable ? 503 : 404, describe_unknown_model(fleet_.catalog(), query.model, query.routing_group));
  }
  choice.prompt = make_prompt(*choice.team->pool, query, adapter);
  choice.candidates = find_candidates(*choice.team->pool, choice.prompt);
  choice.refusal = rule_out(*choice.team, query, adapter, choice.candidates);
  if (!choice.refusal.empty()) choice.status = query.worker.empty() ? 503 : 404;
  return choice;
}

void Dispatcher::conclude(const Query& query, Decision decision, Choice& choice) const {
  choice.member = &choice.team->members[decision.candidate];
  choice.decision = std::move(decision);
  if (options_.on_choice) options_.on_choice(query, choice);
}

Choice Dispatcher::select(const Query& query, Time now) {
  Choice choice = survey(query);
  if (choice.status != 200) return choice;
  conclude(query, selector_.select(choice.prompt, choice.candidates, now, query.options).value(), choice);
  return choice;
}

Choice Dispatcher::route(const Query& query, Time now) {
  Choice choice = survey(query);
  if (choice.status != 200) return choice;
  Routed routed = selector_.route(choice.prompt, choice.candidates, now, query.options).value();
  choice.reservation = std::move(routed.reservation);
  conclude(query, std::move(routed.decision), choice);
  return choice;
}

Choice Dispatcher::reserve(std::string_view id, const Query& query, Time now) {
  Choice choice = survey(query);
  if (choice.status != 200) return choice;
  conclude(query, selector_.reserve(id, choice.prompt, choice.candidates, now, query.options).value(), choice);
  return choice;
}

}  // namespace kvatlas
