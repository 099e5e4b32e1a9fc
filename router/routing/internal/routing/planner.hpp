// The planner chooses a worker for each request, whichever front end it came through.
//
// It finds the request's pool in the fleet, rules out the sources that must not get it, and leaves the choice among the
// rest to the selector. A request with an OpenAI body first becomes a Query through a Plan (plan.hpp), and one that the
// router sends on itself goes through a Dispatch (dispatch.hpp). What those share between requests is kept here.
//
// Every method is thread-safe, does no I/O and reads no clock.
#pragma once

#include "indexer/query/unknown_models.hpp"
#include "routing/fleet.hpp"
#include "routing/recent_models.hpp"
#include "routing/response_homes.hpp"
#include "routing/retry_guards.hpp"
#include "routing/select/selector.hpp"
#include "routing/tokenizer.hpp"
#include "routing/tokens/memo.hpp"

namespace kvatlas {

inline constexpr std::size_t default_max_tokens = std::size_t{1} << 24;

/// Which part of a request a worker is wanted for. It matters only in a pool with roles.
enum class Part : std::uint8_t {
  /// The reply. If a decode worker is chosen, a prefill worker may then be chosen for it.
  reply,
  prefill,
  /// All of it, because no prefill worker could help.
  whole,
};

/// What the planner needs to know about a request. It owns nothing. With no tokens, hashes or text, the request is
/// routed by load alone.
struct Query {
  /// Any name that a worker lists for a model, or an adapter as its engine spells it. If it is empty, any model will
  /// do.
  std::string_view model;
  std::string_view routing_group = "default";
  std::string_view lora_name;
  std::string_view cache_salt;
  /// A refusal must not name other routing groups or their models.
  bool own_group_only = false;

  std::span<const Token> tokens;
  std::span<const Image> images;
  /// In place of tokens: local hashes, with the prompt's length if that is known.
  std::span<const LocalHash> hashes;
  std::uint32_t length = 0;
  /// In place of both; see text_prompt().
  std::string_view text;

  /// SGLang's other way to name an adapter.
  std::string_view lora_path;
  /// The most that the reply may take; 0 if the request does not say.
  std::uint32_t max_output_tokens = 0;
  /// Only sources with a server will do.
  bool needs_url = false;
  /// Only those whose endpoint is known will do, and if there is a subset, only those in it.
  bool needs_endpoint = false;
  const NameSet* subset = nullptr;
  bool includes_drained = false;
  Part part = Part::reply;
  std::span<const std::shared_ptr<Server>> tried;
  SelectOptions options;

  /// A prompt that has been hashed already, in place of all the above forms.
  const Prompt* prompt = nullptr;
  /// If set, only this worker will do, and only this rank.
  std::string_view worker;
  std::optional<std::uint32_t> dp_rank;
};

/// Why a request must wait, and for which pool.
struct Held {
  Hold why;
  PoolName pool;
};

struct Choice {
  /// Null if there is no worker. Then `refusal` says why, and `status` is 404 for an unknown model, 413 for too many
  /// tokens, 429 if the decision is a hold, and 503 otherwise.
  const FleetSource* source = nullptr;
  int status = 200;
  std::string refusal;

  Decision decision;
  /// Holds the load after route().
  Reservation reservation;
  std::shared_ptr<Fetch> fetch;
  Prompt prompt;
  const FleetPool* pool = nullptr;
  /// One for each of the pool's sources.
  std::vector<Candidate> candidates;
  /// Keeps the pointers valid. Move the reservation out and drop the rest for a long reply.
  std::shared_ptr<const FleetView> view;

  explicit operator bool() const { return source != nullptr; }
  std::optional<Held> held() const;
};

struct PlannerOptions {
  std::size_t max_tokens = default_max_tokens;
  /// How often a request that a worker has received is sent to another. Failures to connect do not count.
  std::uint32_t max_retries = 2;
  TokenizerOptions tokenizer;
  /// Hears of each choice that found a worker, on the thread that made it.
  std::function<void(const Query&, const Choice&)> on_choice;
  /// If set, it is told of queries for a model that no worker has.
  UnknownModels* unknown_models = nullptr;
};

class Planner {
 public:
  /// Both must outlive it.
  Planner(Fleet& fleet, Selector& selector, PlannerOptions options = {})
      : fleet_(fleet), selector_(selector), options_(std::move(options)) {}

  // As the selector's methods of the same names.
  Choice select(const Query& query, Time now);
  Choice route(const Query& query, Time now);
  Choice reserve(std::string_view id, const Query& query, Time now);

  /// Chooses nothing: `source` stays null, and the candidates show which sources could serve the query, such as for
  /// tokenizing it. `status` is 200 if some candidate is eligible.
  Choice survey(const Query& query, Time now) const;

  const PlannerOptions& options() const { return options_; }
  Fleet& fleet() const { return fleet_; }
  Selector& selector() const { return selector_; }
  HealthRules& health() { return health_; }
  RetryBudget& retry_budget() { return retry_budget_; }
  CrashGuard& crash_guard() { return crash_guard_; }
  Tokenizer& tokenizer() { return tokenizer_; }
  TokenMemo& memo() { return memo_; }
  ResponseHomes& response_homes() { return response_homes_; }
  RecentModels& recent_models() { return recent_models_; }

 private:
  /// A survey that also counts a request for an unknown model.
  Choice prepare(const Query& query, Time now) const;
  void conclude(const Query& query, Decision decision, Choice& choice) const;

  Fleet& fleet_;
  Selector& selector_;
  const PlannerOptions options_;
  Tokenizer tokenizer_{options_.tokenizer};
  TokenMemo memo_{options_.tokenizer.max_memo_bytes};
  ResponseHomes response_homes_;
  RecentModels recent_models_;
  HealthRules health_{fleet_};
  RetryBudget retry_budget_;
  CrashGuard crash_guard_{health_};
};

}  // namespace kvatlas
