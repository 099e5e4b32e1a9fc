// Everything that the service knows about itself at one moment. /workers, /status, /metrics and the log all show this.
#pragma once

#include "front/request_counters.hpp"
#include "indexer/query/unknown_models.hpp"
#include "indexer/sync_options.hpp"
#include "net/options.hpp"
#include "routing/fleet.hpp"
#include "routing/queue_figures.hpp"
#include "routing/tokenizer.hpp"
#include "routing/tokens/memo.hpp"
#include "service/monitor/request_figures.hpp"
#include "transport/zmq/engine_address.hpp"

namespace kvatlas {

/// Dynamo's names, which all routes use.
inline constexpr std::array<std::string_view, tier_count> tier_labels{"gpu", "cpu", "disk"};

struct Problem {
  /// A snake_case literal, listed in docs/diagnosis.md.
  std::string_view code;
  std::string cause;
  std::string remedy;
  /// It explains a low score, but may well be intended or pass by itself.
  bool notice = false;

  std::string_view severity() const { return notice ? "notice" : "warning"; }
};

struct SourceReport : FleetSource {
  SourceInfo info;
  FeedStatus status;
  SourceCounts counts;
  Load load;
  Traffic traffic;
  PeerTraffic peers;
  /// Empty unless it is read over ZMQ.
  EngineAddress events;

  /// Whether it may get requests, with its silence taken into account.
  bool serving(Time now) const { return in_service() && (!status.silent || answers(now)); }

  // The diagnosis.
  std::vector<Problem> problems;
};

struct BrokerReport {
  /// "nats" or "dynamo".
  std::string_view feed;
  /// Without secrets.
  std::string url;
  bool connected = false;
  std::string last_error;
  SyncTotals totals;
};

/// A rank that was in the fleet a short while ago.
struct Departure {
  // The values of `how`.
  static constexpr std::string_view goodbye = "goodbye";
  static constexpr std::string_view went_silent = "went_silent";
  static constexpr std::string_view unregistered = "unregistered";

  SourceId id{};
  SourceKey key;
  bool integer_id = false;
  std::string url;
  std::string_view how;
  /// When the router dropped it.
  Time time;
  std::optional<Time> last_heard;
};

struct PoolReport : PoolPressure {
  PoolName name;
  /// Those in service.
  std::size_t workers = 0;
  QueueFigures::Line waiting;

  bool is_measured() const { return best_prefill_share > 0; }
  /// So many that no request would have to wait.
  double workers_needed() const {
    return workers_for_traffic + workers_for_a_waiting_request * static_cast<double>(waiting.requests);
  }
};

struct Report {
  Time now;
  Duration uptime{};
  bool ready = false;
  PolicyKind policy = PolicyKind::standard;
  std::size_t index_bytes = 0;
  std::size_t max_index_bytes = 0;
  std::size_t other_replicas = 0;
  /// Of the decision log, the request log and the traffic trace.
  std::uint64_t dropped_log_lines = 0;

  /// Keeps the sources alive.
  std::shared_ptr<const FleetView> view;
  /// In the order of their keys, so a worker's ranks are neighbours.
  std::vector<SourceReport> sources;
  /// The latest is first.
  std::vector<Departure> departures;
  std::vector<BrokerReport> brokers;
  std::vector<UnknownModels::Asked> unknown_models;
  SelectorStatistics selector;
  /// The traffic of about the last five minutes.
  Traffic recent;
  http::ServerStats server;
  RequestCounts proxy;
  QueueFigures queue;
  /// In the order of their names.
  std::vector<PoolReport> pools;
  TokenizerStats tokenizer;
  MemoStats memo;
  bool has_tokenizer_url = false;
  /// The proxied requests of about the last five minutes, with those that reached no model.
  RequestFigures recent_requests;
  std::map<std::string, ModelRequests> model_requests;
  /// Only for ranks at which an attempt has failed. Some of them may have left.
  std::map<SourceKey, WorkerErrors> worker_errors;
  /// What the router itself has lately lacked, such as file descriptors.
  std::string own_failure;

  /// Those of the service as a whole.
  std::vector<Problem> problems;
};

/// One for each pool among the report's sources. The report must already have its `queue`.
std::vector<PoolReport> pool_reports(const std::map<PoolName, PoolPressure>& pressures, const Report& report);

/// The cause of the most missed tokens, leaving out those that were never seen, which no router can help.
std::optional<MissCause> main_miss_cause(const Traffic& traffic);

}  // namespace kvatlas
