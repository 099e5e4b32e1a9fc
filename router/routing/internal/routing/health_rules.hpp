// Decides which servers are fit for requests, from their health checks and from the fate of the requests themselves.
// docs/failures.md explains the rules to operators.
//
// No client may get a good server ejected. So a failed request is only a suspicion, until a sibling serves that same
// request or a probe of our own fails too.
//
// The conclusions go to the fleet. Every method is thread-safe, does no I/O and reads no clock.
#pragma once

#include <mutex>

#include "routing/fleet.hpp"
#include "routing/openai/probe_request.hpp"

namespace kvatlas {

/// A minimal inference request that is to be sent to a server.
struct Probe {
  static constexpr Duration timeout = std::chrono::seconds(20);

  std::shared_ptr<Server> server;
  /// A sibling. If needs_control() says so, the same request is sent there too, to show that it can succeed at all.
  std::shared_ptr<Server> control;
  SourceKey source;
  ProbeKind kind;
  /// Set for a server that takes no prompt without a partner. Its health check then stands in for the request.
  std::string_view health_path;

  /// A refusal may mean that the probe does not suit the model, and silence that the whole pool is busy.
  bool needs_control(const Failure& failure) const {
    return control && (failure.kind == FailureKind::rejected || failure.kind == FailureKind::timeout);
  }
};

class HealthRules {
 public:
  /// The fleet must outlive it.
  explicit HealthRules(Fleet& fleet) : fleet_(fleet) {}

  /// Has `action` called whenever due_probes() should be asked without delay. It must not call this object.
  void on_probe_due(std::function<void()> action);

  // Health checks.

  /// `failure` is null if the check passed.
  void on_check(const FleetSource& source, const Failure* failure, bool asleep, Time started, Time now);

  // Requests.

  void on_success(const std::shared_ptr<Server>& server, Time now);
  /// `like` is the probe that resembles the request, and `sent` is when the server was given it.
  void on_failure(const std::shared_ptr<Server>& server, const Failure& failure, ProbeKind like, Time sent, Time now);
  /// A sibling has served the request that failed on this server.
  void confirm(const std::shared_ptr<Server>& server, const SourceKey& source, const Failure& failure, Time sent,
               Time now);
  /// The request that failed on this server failed on a sibling too, so it is the request that is at fault.
  void acquit(const std::shared_ptr<Server>& server);
  /// Whether the server has rejected so many requests in a row that a sibling should be asked for a second opinion.
  bool doubts_rejection(const std::shared_ptr<Server>& server, Time now);
  /// Whether the server went down within a few seconds after `time`.
  bool went_down_after(const std::shared_ptr<Server>& server, Time time);

  // Probes.

  /// Call it several times a second, and report each probe's outcome.
  std::vector<Probe> due_probes(Time now);
  /// `failure` is null if the probe passed. `control_failed` means that the same request failed on the sibling too.
  void on_probe(const Probe& probe, const Failure* failure, bool control_failed, Time now);

  /// What the router itself last lacked, if that was within the last minute.
  std::string own_failure(Time now) const;

 private:
  struct Record {
    int failed_checks = 0;
    /// The last few times at which it went down.
    std::vector<Time> went_down;
    bool is_down = false;

    /// Since its last success: the requests that failed, and those of them that a sibling served.
    int failures = 0;
    int confirmed_failures = 0;
    ProbeKind probe_kind;
    bool wants_probe = false;
    std::optional<Time> probe_started;
    std::optional<Time> probe_ended;
    bool probe_passed = false;
    bool stalled = false;

    /// While it is ejected, when it is probed next.
    std::optional<Time> ejected_until;
    /// The ejections and failed probes in a row, which set the back-off.
    int ejections = 0;
    Time returned;
  };

  bool is_cleared(const Record& record, Time now) const;
  void set_down(Record& record, bool down, Time now);
  bool is_probe_due(const FleetPool& pool, const FleetSource& source, const Record& record, Time now) const;
  void eject(Server& server, Record& record, const SourceKey& source, const Failure& failure, Time now);
  void set_stalled(Server& server, Record& record, bool stalled);

  Fleet& fleet_;
  /// Taken before the fleet's.
  mutable std::mutex mutex_;
  std::function<void()> on_probe_due_;
  std::map<std::weak_ptr<Server>, Record, std::owner_less<>> records_;
  std::string own_failure_;
  Time own_failure_time_;
};

}  // namespace kvatlas
