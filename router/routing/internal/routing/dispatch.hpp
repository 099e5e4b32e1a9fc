// The decisions about one request that the router or a gateway sends on: which worker gets it, whether it moves to
// another after a failure, and what its reply teaches the router.
//
// The front end does the sending, and reports what happens. A Dispatch does no I/O and reads no clock, so a simulation
// can stand in for the front end. The request's load is released however it ends. One thread uses it at a time.
#pragma once

#include "base/request_error.hpp"
#include "routing/openai/output_counter.hpp"
#include "routing/openai/reply_judge.hpp"
#include "routing/openai/usage_reader.hpp"
#include "routing/plan.hpp"
#include "routing/request_record.hpp"

namespace kvatlas {

/// Where one attempt goes.
struct Target {
  std::shared_ptr<CatalogSource> cache;
  /// Null only for a request that is merely scored.
  std::shared_ptr<Server> server;
  /// The header that selects the rank behind the server, and its value. The name is empty if none is to be sent.
  std::string_view rank_header;
  std::uint32_t rank = 0;
  /// Set if it is a decode worker that is to get this request's KV from a prefill worker.
  Pairing pairing = Pairing::none;
  std::uint16_t bootstrap_port = 0;
  /// For a gateway: the server's endpoint, and then those to try if that fails. The rank header suits them all.
  std::vector<std::string> endpoints;

  const SourceKey& key() const { return cache->key(); }
};

struct DispatchOptions {
  /// If false, any worker will do, because the request is only scored.
  bool needs_url = true;
  /// A worker that sends nothing for this long has failed the request.
  Duration reply_timeout = std::chrono::minutes(30);
  /// The same for a worker that shows no sign of life at all.
  Duration frozen_timeout = std::chrono::seconds(30);
  /// It finds the prefill worker for another dispatch's target, and the client never sees its reply.
  bool only_prefills = false;
  /// A gateway sends the request, so the router can neither retry it nor split it between two workers.
  bool through_gateway = false;
  /// If set, the only endpoints that the gateway allows. It must outlive the dispatch.
  const NameSet* subset = nullptr;
};

class Dispatch {
 public:
  /// It writes what happens into `record`, which like the plan must outlive it.
  Dispatch(Planner& planner, Plan& plan, RequestRecord& record, const DispatchOptions& options);
  ~Dispatch();

  /// Chooses the first worker, and throws RequestError if there is none. If the request must wait instead, call this
  /// again later. Without a patience it never must.
  std::optional<Held> start(const std::optional<Patience>& patience, Time now);

  const Target& target() const { return target_; }

  /// What the front end is to do with a piece of the reply.
  enum class Step : std::uint8_t {
    /// Keep it back, because it is too early to tell whether the reply is a failure.
    hold,
    /// Send it to the client, after all that was held.
    relay,
    /// Drop the reply, and send the request to the new target.
    move_on,
  };

  /// The gateway got the reply from this endpoint. If that is not the target, the request's load moves there. False if
  /// it is no worker of the pool, and the dispatch is then over.
  bool on_served_by(std::string_view endpoint, Time now);
  void on_head(int status, bool is_stream);
  Step on_piece(std::string_view piece, bool last, Time now);

  /// The attempt ended without a whole reply. Before any of it was relayed, this moves on to a new target or else
  /// throws RequestError. Afterwards the request is over.
  void on_failure(const Failure& failure, Time now);

  /// Call it about once a second while waiting for the worker, which last sent something at `last_heard`. If it returns
  /// a reason, abort the attempt and report that as a timeout.
  std::string_view why_to_give_up(Time last_heard, Time now);

  /// Moves a request with a pairing to a worker that serves it alone, because its prefill failed for this reason.
  /// Throws RequestError if there is none.
  void do_without_prefill(std::string_view reason, Time now);
  /// Ends an attempt that the front end has broken off through no fault of the worker.
  void abandon() { reservation_.cancel(); }

  /// Ends a request that is only scored.
  void finish_scoring(Time now) { record_.hit = reservation_.finish(now); }

 private:
  Query query() const;
  Choice choose_first(const std::optional<Patience>& patience, Time now);
  void adopt(Choice choice, Time now);
  void leave_server();
  bool continues_search(const Failure& failure, Time now);
  bool may_be_fault_of_prefill(const Failure& failure, Time now);
  bool is_worth_retrying(const Failure& failure, Time now);
  bool may_retry(bool delivered, Time now);
  /// Returns nothing if the request has moved, and otherwise why no worker is left, which may be empty.
  std::optional<std::string> fail_over(const Failure& failure, Time now);
  void note_failure(const Failure& failure, Time now);
  void give_up(const Failure& failure, Time now);
  void on_first_output(Time now);

  Planner& planner_;
  Plan& plan_;
  RequestRecord& record_;
  const DispatchOptions options_;
  /// A hash of the request, which start() works out.
  std::uint64_t fingerprint_ = 0;

  /// The servers that the request has left.
  std::vector<std::shared_ptr<Server>> tried_;
  struct Delivery {
    std::shared_ptr<Server> server;
    Time sent;
    Time failed;
  };
  /// One for each of record_.failed_attempts.
  std::vector<Delivery> failed_on_;
  std::uint32_t retries_ = 0;
  /// The request names a stored response: it can go only to the worker that has it, or that worker is being looked for.
  bool pinned_ = false;
  bool searching_ = false;
  Part part_ = options_.only_prefills ? Part::prefill : options_.through_gateway ? Part::whole : Part::reply;
  bool has_blamed_prefill_ = false;

  Target target_;
  Time sent_;
  Reservation reservation_;
  std::optional<ReplyJudge> judge_;
  UsageReader usage_;
  /// Only a trace needs the length of a stream that has no usage.
  std::optional<OutputCounter> counter_;
  /// The start of the reply, which holds a response's id.
  std::string reply_start_;
  bool relaying_ = false;
  bool has_output_ = false;
};

}  // namespace kvatlas
