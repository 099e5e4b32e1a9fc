// The decisions about one request that the router sends on itself: which worker gets it, whether it moves to another
// after a failure, and what its reply teaches the router.
//
// The front end does the sending, and reports what happens. A Dispatch does no I/O and reads no clock, so a simulation
// can stand in for the front end. The request's load is released however it ends. One thread uses it at a time.
#pragma once

#include "base/request_error.hpp"
#include "routing/openai/usage_reader.hpp"
#include "routing/plan.hpp"
#include "routing/request_record.hpp"

namespace kvatlas {

/// Where one attempt goes.
struct Target {
  std::shared_ptr<CatalogSource> cache;
  bool integer_id = false;
  std::string url;
  Url address;
  /// The header that selects the rank behind the URL; empty if the request must not carry one.
  std::string_view rank_header;
  Decision decision;

  const SourceKey& key() const { return cache->key(); }
};

class Dispatch {
 public:
  /// Chooses the first worker. Throws RequestError if there is none. It writes what happens into `record`,
  /// which like the plan must outlive it.
  /// Without `needs_url`, any worker will do: the request is only scored.
  Dispatch(Planner& planner, Plan& plan, RequestRecord& record, Time now, bool needs_url = true);

  const Target& target() const { return target_; }
  std::size_t retries() const { return tried_urls_.size(); }

  // Until the first byte of a reply has been relayed, the request can move to another target.

  /// The worker could not be reached, or it failed without a reply. Moves on, or else throws RequestError.
  void on_failure(const std::string& reason, bool reached, Time now);
  /// The head of a reply has come. True if the request has moved on, and the reply is to be dropped.
  bool retries_after(int status, Time now);
  /// Whether the worker has stopped answering its health checks.
  bool target_is_unresponsive() const;
  /// Whether on_failure() would find another worker.
  bool can_retry(Time now) const;

  // From here on the reply is being relayed.

  void on_first_piece(int status, bool is_stream, std::string_view piece, Time now);
  /// Call it for every piece, the first included.
  void on_piece(std::string_view piece) { usage_.feed(piece); }
  void finish(Time now);

 private:
  Query query() const;
  Choice choose(Time now);
  void adopt(Choice choice, Time now);
  bool may_retry(bool reached) const;
  /// Returns the choice that refused, or nothing if the request has moved.
  std::optional<Choice> move_on(std::string_view reason, bool reached, Time now);

  Planner& planner_;
  Plan& plan_;
  RequestRecord& record_;
  const bool needs_url_;
  std::vector<std::string> tried_urls_;
  /// The attempts that a worker received and failed.
  std::uint32_t failed_deliveries_ = 0;

  Target target_;
  Reservation reservation_;
  UsageReader usage_;
};

}  // namespace kvatlas
