#include "eligibility.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas {
namespace {

/// Why a source cannot have a request, in the order in which it is asked. The last four before `none` are soft: they
/// yield, the last one first, if no other source is left.
enum class Obstacle : std::uint8_t {
  other_worker,
  outside_subset,
  other_role,
  no_url,
  drained,
  not_ready,
  asleep,
  unhealthy,
  unchecked,
  no_name,
  no_adapter,
  too_long,
  tried,
  other_model,
  ejected,
  only_prefills,
  silent,
  none
};

struct ObstacleText {
  /// For the request's record, and for the client if nobody is left.
  std::string_view code;
  std::string_view words;
};

constexpr ObstacleText obstacle_texts[] = {
    {"not_asked_for", "not the one asked for"},
    {"outside_subset", "outside the gateway's subset"},
    {"other_role", "in another role"},
    {"no_url", "without a URL (give `url` when registering, or --url to the relay)"},
    {"drained", "drained"},
    {"not_ready", "in a pod that is not ready"},
    {"asleep", "asleep"},
    {"unhealthy", "failing health checks"},
    {"unchecked", "waiting for a first health check"},
    {"no_such_name", "without that name for the model"},
    {"no_adapter", "without the adapter"},
    {"too_long", "with too small a max_model_len"},
    {"already_tried", "already tried"},
    {"wrong_model", "serving another model"},
    {"ejected", "ejected"},
    {"other_role", "only for prefill"},
    {"silent", "silent"},
    {},
};

bool any_source(const FleetPool& pool, const auto& holds) { return std::ranges::any_of(pool.sources, holds); }

bool selects_adapter(const FleetSource& source, const Naming& naming) {
  return naming.adapter_is_suffix.value_or(source.engine->adapter_is_suffix) == source.engine->adapter_is_suffix;
}

/// The same questions, asked of each source of one pool.
class Screening {
 public:
  Screening(const Naming& naming, const Query& query, const Prompt& prompt) : naming_(naming), query_(query) {
    adapter_is_listed_ = !naming.adapter.empty() && any_source(*naming.pool, [&](const FleetSource& source) {
      return source.has_adapter(naming.adapter);
    });
    // The length of a prompt without tokens is a guess, so only a clear excess counts.
    const std::uint64_t prompt_tokens = prompt.text_only ? std::uint64_t{prompt.length} * 2 / 3 : prompt.length;
    // If the reply fits nowhere the prompt may, and if that fits nowhere any engine can word the error.
    for (const std::uint64_t tokens :
         {prompt_tokens + std::max(query.max_output_tokens, 1U), prompt_tokens + 1, std::uint64_t{0}}) {
      needed_tokens_ = tokens;
      if (any_source(*naming.pool, [&](const FleetSource& source) { return fits(source); })) break;
    }
  }

  Obstacle obstacle_of(const FleetSource& source) const {
    if (query_.subset != nullptr && !query_.subset->contains(source.endpoint)) return Obstacle::outside_subset;
    if (!query_.worker.empty()) {
      // The request can go nowhere else, or has gone there already, so the source's state does not matter.
      const SourceKey& key = source.key();
      return key.worker == query_.worker && query_.dp_rank.value_or(key.dp_rank) == key.dp_rank
                 ? Obstacle::none
                 : Obstacle::other_worker;
    }
    if (!suits_part(source)) return Obstacle::other_role;
    if (query_.needs_url && !source.server) return Obstacle::no_url;
    if (source.drain.drained && !query_.includes_drained) return Obstacle::drained;
    if (source.readiness != Readiness::ready && !query_.includes_drained) return Obstacle::not_ready;
    if (source.health == Health::asleep) return Obstacle::asleep;
    if (source.unhealthy()) return Obstacle::unhealthy;
    if (source.awaits_check || (query_.needs_endpoint && source.endpoint.empty())) return Obstacle::unchecked;
    if (!naming_.alias.empty() && !(source.models && source.models->names.contains(naming_.alias)))
      return Obstacle::no_name;
    if (!naming_.adapter.empty() && !has_adapter(source)) return Obstacle::no_adapter;
    if (!fits(source)) return Obstacle::too_long;
    if (source.server && std::ranges::count(query_.tried, source.server) > 0) return Obstacle::tried;
    if (source.engine->checks_model_name && naming_.alias.empty() && source.serves_other_model())
      return Obstacle::other_model;
    if (source.ejected_for) return Obstacle::ejected;
    return source.role == Role::prefill && query_.part != Part::prefill ? Obstacle::only_prefills : Obstacle::none;
  }

 private:
  bool suits_part(const FleetSource& source) const {
    if (query_.part == Part::prefill) return source.role == Role::prefill;
    return !source.needs_partner() || (query_.part == Part::reply && source.role == Role::decode);
  }

  /// A source whose adapters are unknown is given a chance only while no other lists this one.
  bool has_adapter(const FleetSource& source) const {
    return selects_adapter(source, naming_) &&
           (source.knows_adapters() ? source.has_adapter(naming_.adapter) : !adapter_is_listed_);
  }

  bool fits(const FleetSource& source) const {
    return !source.models || source.models->max_tokens == 0 || needed_tokens_ <= source.models->max_tokens;
  }

  const Naming& naming_;
  const Query& query_;
  bool adapter_is_listed_ = false;
  std::uint64_t needed_tokens_ = 0;
};

/// What `name` means in one pool, other than the pool's own model. The pool is null if it means nothing.
Naming find_in_pool(const FleetPool& pool, std::string_view model, std::string_view name) {
  const auto lists = [&](std::string_view adapter, bool as_suffix) {
    return any_source(pool, [&](const FleetSource& source) {
      return source.engine->adapter_is_suffix == as_suffix && source.has_adapter(adapter);
    });
  };
  if (lists(name, false)) return {&pool, name, false};
  if (name.size() > model.size() + 1 && name.starts_with(model) && name[model.size()] == ':') {
    if (const std::string_view adapter = name.substr(model.size() + 1); lists(adapter, true))
      return {&pool, adapter, true};
  }
  const auto is_alias = [&](const FleetSource& source) {
    return source.models && !source.serves_other_model() && source.models->names.contains(name);
  };
  if (any_source(pool, is_alias)) return {.pool = &pool, .alias = name};
  // SGLang lists its adapters by their bare names, and yet serves the base model to a request that uses one.
  return {lists(name, true) ? &pool : nullptr};
}

Naming find_pool(const FleetView& view, const Query& query) {
  if (const FleetPool* pool = view.pool(query.model, query.routing_group)) return {pool};
  const auto group = view.groups.find(query.routing_group);
  if (group == view.groups.end()) return {};
  for (const auto& [model, pool] : group->second) {
    const Naming naming = query.model.empty() ? Naming{pool.get()} : find_in_pool(*pool, model, query.model);
    if (naming.pool == nullptr) continue;
    const Screening screening(naming, query, {});
    const auto usable = [&](const FleetSource& source) { return screening.obstacle_of(source) == Obstacle::none; };
    if (!query.model.empty() || any_source(*pool, usable)) return naming;
  }
  return {query.model.empty() ? group->second.begin()->second.get() : nullptr};
}

}  // namespace

Naming resolve_name(const FleetView& view, const Query& query) {
  Naming naming = find_pool(view, query);
  if (naming.pool == nullptr || !naming.adapter.empty()) return naming;
  naming.adapter = query.lora_name;
  // Other engines ignore lora_path.
  if (!query.lora_path.empty() &&
      any_source(*naming.pool, [](const FleetSource& source) { return source.engine->adapter_is_suffix; })) {
    naming.adapter = query.lora_path;
    naming.adapter_is_suffix = true;
  }
  return naming;
}

std::string rule_out(const Naming& naming, const Query& query, const Prompt& prompt, std::span<Candidate> candidates,
                     Time now) {
  const std::vector<FleetSource>& sources = naming.pool->sources;
  const Screening screening(naming, query, prompt);
  std::vector<Obstacle> obstacles(sources.size());
  // Silence is no obstacle while the source's server answers. If a check is overdue, silence yields until it has
  // failed.
  const auto may_yield = [&](std::size_t i) {
    return obstacles[i] >= Obstacle::other_model &&
           (obstacles[i] == Obstacle::none || !candidates[i].vitals.silent || sources[i].health == Health::passing);
  };
  Obstacle least = Obstacle::other_worker;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    obstacles[i] = screening.obstacle_of(sources[i]);
    if (obstacles[i] == Obstacle::none && candidates[i].vitals.silent && query.worker.empty() &&
        !sources[i].answers(now))
      obstacles[i] = Obstacle::silent;
    if (may_yield(i)) least = std::max(least, obstacles[i]);
  }

  std::array<std::size_t, std::size(obstacle_texts)> counts{};
  for (std::size_t i = 0; i < sources.size(); ++i) {
    Candidate& candidate = candidates[i];
    const FleetSource& source = sources[i];
    candidate.eligible = obstacles[i] == least && may_yield(i);
    candidate.ruled_out_because = candidate.eligible ? "" : obstacle_texts[static_cast<std::size_t>(obstacles[i])].code;
    candidate.suspect = source.stalled || (source.server && now < source.server->suspect_until.load());
    candidate.in_service = source.in_service();
    candidate.role = source.role;
    candidate.only_decodes = source.role == Role::decode && query.part == Part::reply;
    candidate.reported_cache_tokens = source.cache_tokens;
    candidate.vitals.silent = candidate.vitals.silent || source.feed_cut;
    ++counts.at(static_cast<std::size_t>(obstacles[i]));
  }
  if (least >= Obstacle::other_model) return {};

  std::string why;
  for (std::size_t i = 0; i < counts.size(); ++i) {
    if (counts.at(i) > 0) why += fmt::format("{}{} {}", why.empty() ? "" : ", ", counts.at(i), obstacle_texts[i].words);
  }
  return fmt::format("no worker of model \"{}\" can take the request{}: {}", sources.front().key().model,
                     naming.adapter.empty() ? "" : fmt::format(" for adapter \"{:.512}\"", naming.adapter), why);
}

}  // namespace kvatlas
