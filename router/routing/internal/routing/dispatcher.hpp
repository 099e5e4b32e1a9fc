// Chooses a worker for a request, for the selection routes and the proxy alike: it finds the request's team in the
// fleet, rules out the members that must not get it, and leaves the rest to the selector. It is thread-safe.
#pragma once

#include "indexer/query/unknown_models.hpp"
#include "routing/fleet.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas {

inline constexpr std::size_t default_max_tokens = std::size_t{1} << 24;

/// Nothing here is owned. With no tokens, hashes or text, the request is routed by load alone.
struct Query {
  /// A model, or an adapter that a worker lists. If it is empty, any model will do.
  std::string_view model;
  std::string_view routing_group = "default";
  std::string_view lora_name;
  std::string_view cache_salt;

  std::span<const Token> tokens;
  /// In place of tokens: local hashes, with the prompt's length if that is known.
  std::span<const LocalHash> hashes;
  std::uint32_t length = 0;
  /// In place of both; see text_prompt().
  std::string_view text;

  /// Only members with an address will do.
  bool needs_url = false;
  /// Members with these values of Member::url have been tried.
  std::span<const std::string> excluded_urls;
  SelectOptions options;

  /// The prompt of an earlier choice, in place of all the above forms.
  const Prompt* prompt = nullptr;
  /// If set, only this worker will do, and only this rank.
  std::string_view worker;
  std::optional<std::uint32_t> dp_rank;
};

struct Choice {
  /// Null if there is no worker. Then `refusal` says why, and `status` is 404 for an unknown model, 413 for too many
  /// tokens and 503 otherwise.
  const Member* member = nullptr;
  int status = 200;
  std::string refusal;

  Decision decision;
  /// Holds the load after route().
  Reservation reservation;
  Prompt prompt;
  const Team* team = nullptr;
  /// One for each of the team's members.
  std::vector<Candidate> candidates;
  /// Keeps the pointers valid. Move the reservation out and drop the rest for a long reply.
  std::shared_ptr<const FleetView> view;

  explicit operator bool() const { return member != nullptr; }
};

struct DispatcherOptions {
  std::size_t max_tokens = default_max_tokens;
  /// Hears of each choice that found a worker, on the thread that made it.
  std::function<void(const Query&, const Choice&)> on_choice;
  /// If set, it is told of queries for a model that no worker has.
  UnknownModels* unknown_models = nullptr;
};

class Dispatcher {
 public:
  /// Both must outlive it.
  Dispatcher(Fleet& fleet, Selector& selector, DispatcherOptions options = {})
      : fleet_(fleet), selector_(selector), options_(std::move(options)) {}

  // As the selector's methods of the same names.
  Choice select(const Query& query, Time now);
  Choice route(const Query& query, Time now);
  Choice reserve(std::string_view id, const Query& query, Time now);

  /// Chooses nothing: `member` stays null, and the candidates show which members could serve the query, such as for
  /// tokenizing it. `status` is 200 if some candidate is eligible.
  Choice survey(const Query& query) const;

  Fleet& fleet() const { return fleet_; }

 private:
  void conclude(const Query& query, Decision decision, Choice& choice) const;

  Fleet& fleet_;
  Selector& selector_;
  DispatcherOptions options_;
};

}  // namespace kvatlas
