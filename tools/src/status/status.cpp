#include "tools/status/status.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/table.hpp"

namespace kvatlas {
namespace {

using nlohmann::json;
using Rows = std::vector<std::vector<std::string>>;

constexpr std::array miss_causes{"never_seen", "evicted", "passed_over", "tokens_unavailable", "out_of_sync"};

std::string text(const json& value) { return value.is_string() ? value.get<std::string>() : value.dump(); }

std::string percent(const json& part, const json& whole) {
  return whole == 0 ? "-" : fmt::format("{:.1f}%", 100 * part.get<double>() / whole.get<double>());
}

std::string age(const json& value) {
  const auto seconds = value.get<double>();
  return seconds < 100 ? fmt::format("{:.0f} s ago", seconds) : fmt::format("{:.0f} min ago", seconds / 60);
}

/// Null if the field is missing, as the newer ones are in the reply of an older router.
const json& optional_field(const json& object, const char* name) {
  static const json null;
  return object.contains(name) ? object.at(name) : null;
}

bool is_predicted(const json& traffic) { return optional_field(traffic, "hit_rate_is_predicted") == true; }

std::string hit_rate(const json& traffic) {
  return percent(traffic.at("cached_tokens"), traffic.at("prompt_tokens")) +
         (is_predicted(traffic) ? " predicted" : "");
}

std::string model_of(const json& entry) {
  const std::string group = text(entry.at("routing_group"));
  return text(entry.at("model_name")) + (group == "default" ? "" : " (" + group + ")");
}

std::string headline(const json& status) {
  std::string line = fmt::format("{}, up {:.0f} s, policy {}, index {:.1f} MiB",
                                 status.at("ready") ? "ready" : "not ready", status.at("uptime_s").get<double>(),
                                 text(status.at("policy")), status.at("index_bytes").get<double>() / (1 << 20));
  if (const json& brokers = status.at("brokers"); !brokers.empty()) {
    line += fmt::format(", broker {}, other replicas {}", brokers.front().at("connected") ? "connected" : "unreachable",
                        text(status.at("other_replicas")));
  }
  return printable(line) + '\n';
}

std::string service_of(const json& rank) {
  if (rank.at("drained")) return "drained";
  if (rank.at("health") == "failing") return "unhealthy";
  if (rank.at("in_service")) return "yes";
  // Whatever else keeps a rank out of service is among its problems.
  for (const json& problem : optional_field(rank, "problems")) {
    const std::string code = text(problem.at("code"));
    if (code == "not_checked") return "not yet";
    if (code == "not_ready" || code == "terminating" || code == "ejected" || code == "asleep" || code == "wrong_model")
      return code;
  }
  return rank.at("silent") ? "silent" : "no";
}

std::uint64_t recent_errors(const json& rank) {
  const json& errors = optional_field(rank, "errors");
  return errors.is_null() ? 0 : errors.at("recent").get<std::uint64_t>();
}

std::string worker_table(const json& workers) {
  if (workers.empty()) return "";
  Rows rows{{"MODEL", "WORKER", "RANK", "FEED", "STATE", "SERVING", "GPU BLOCKS", "CPU", "DISK", "ACTIVE", "REQUESTS",
             "HITS", "ERRORS"}};
  for (const json& worker : workers) {
    for (const json& rank : worker.at("ranks")) {
      const json& blocks = rank.at("blocks");
      const json& traffic = rank.at("traffic");
      rows.push_back({model_of(worker), text(worker.at("worker_id")), text(rank.at("dp_rank")),
                      text(worker.at("source")), text(rank.at("state")), service_of(rank), text(blocks.at("gpu")),
                      text(blocks.at("cpu")), text(blocks.at("disk")), text(rank.at("active_requests")),
                      text(traffic.at("requests")), hit_rate(traffic), std::to_string(recent_errors(rank))});
    }
  }
  return '\n' + format_table(rows);
}

std::string error_table(const json& workers) {
  Rows rows{{"ERRORS OF THE LAST 5 MINUTES", "RANK", "COUNT", "LAST", "CAUSE", "TEXT"}};
  for (const json& worker : workers) {
    for (const json& rank : worker.at("ranks")) {
      if (recent_errors(rank) == 0) continue;
      const json& errors = rank.at("errors");
      rows.push_back({fmt::format("worker {} of {}", text(worker.at("worker_id")), model_of(worker)),
                      text(rank.at("dp_rank")), text(errors.at("recent")), age(errors.at("last_error_s")),
                      text(errors.at("last_cause")), text(errors.at("last_error"))});
    }
  }
  return rows.size() == 1 ? "" : '\n' + format_table(rows);
}

std::string manner_of(const json& departure) {
  const json& how = departure.at("how");
  if (how == "goodbye") return "said goodbye";
  if (how != "went_silent") return text(how);
  const json& heard = departure.at("last_heard_s");
  return heard.is_null() ? "went silent" : "went silent " + age(heard);
}

std::string departure_table(const json& departures) {
  constexpr std::size_t max_rows = 20;
  if (departures.empty()) return "";
  Rows rows{{"WORKERS THAT LEFT", "RANK", "MODEL", "WHEN", "HOW"}};
  for (const json& each : departures) {
    if (rows.size() > max_rows) break;
    rows.push_back({"worker " + text(each.at("worker_id")), text(each.at("dp_rank")), model_of(each),
                    age(each.at("age_s")), manner_of(each)});
  }
  const std::size_t more = departures.size() - (rows.size() - 1);
  return '\n' + format_table(rows) + (more > 0 ? fmt::format("{} more have left; --json lists them.\n", more) : "");
}

/// The median and the 99th percentile.
std::string latency_of(const json& latency) {
  if (latency.at("count") == 0) return "-";
  const auto milliseconds = [&](const char* name) {
    const double value = 1000 * latency.at(name).get<double>();
    return fmt::format("{:.{}f}", value, value < 1 ? 2 : value < 100 ? 1 : 0);
  };
  return milliseconds("p50_s") + " / " + milliseconds("p99_s");
}

std::string latency_table(const json& models) {
  Rows rows{
      {"P50 / P99 IN MS, 5 MINUTES", "REQUESTS", "FAILED", "TTFT", "PER TOKEN", "WHOLE", "ROUTING", "TOKENIZING"}};
  for (const auto& model : models.items()) {
    const json& requests = model.value();
    if (requests.at("finished") == 0) continue;
    rows.push_back({"model " + model.key(), text(requests.at("finished")), text(requests.at("failed"))});
    for (const char* name :
         {"time_to_first_token", "time_per_output_token", "request_duration", "routing", "tokenizing"}) {
      rows.back().push_back(latency_of(requests.at("latencies").at(name)));
    }
  }
  return rows.size() == 1 ? "" : '\n' + format_table(rows);
}

std::string queue_table(const json& pools) {
  Rows rows{{"THE QUEUE OF", "WAITING", "LONGEST", "CACHES", "PREFILL", "BEST PREFILL", "WORKERS", "NEEDED"}};
  for (const json& pool : pools) {
    const bool is_measured = !pool.at("workers_needed").is_null();
    if (!is_measured && pool.at("waiting_requests") == 0) continue;
    const auto share = [&](const char* name) { return is_measured ? percent(pool.at(name), 1) : "-"; };
    rows.push_back({"model " + model_of(pool), text(pool.at("waiting_requests")),
                    fmt::format("{:.0f} s", pool.at("longest_wait_s").get<double>()),
                    pool.at("overcommitted") ? "overcommitted" : "ok", share("prefill_share"),
                    share("best_prefill_share"), text(pool.at("workers")),
                    is_measured ? fmt::format("{:.1f}", pool.at("workers_needed").get<double>()) : "-"});
  }
  return rows.size() == 1 ? "" : '\n' + format_table(rows);
}

std::string peer_table(const json& workers) {
  Rows rows{{"THE PEER PORT OF", "RANK", "ADDRESS", "FETCHES", "FAILED", "FETCHED TOKENS", "LENT TOKENS", "TOKENS/S"}};
  for (const json& worker : workers) {
    for (const json& rank : worker.at("ranks")) {
      const json peers = rank.value("peers", json());
      if (peers.is_null()) continue;
      std::uint64_t fetches = 0;
      for (const json& count : peers.at("fetches")) fetches += count.get<std::uint64_t>();
      const double rate = peers.at("tokens_per_s");
      rows.push_back({"worker " + text(worker.at("worker_id")), text(rank.at("dp_rank")), text(peers.at("address")),
                      std::to_string(fetches),
                      std::to_string(fetches - peers.at("fetches").at("complete").get<std::uint64_t>()),
                      text(peers.at("fetched_tokens")), text(peers.at("lent_tokens")),
                      rate > 0 ? fmt::format("{:.0f}", rate) : "-"});
    }
  }
  return rows.size() == 1 ? "" : '\n' + format_table(rows);
}

std::string traffic_table(const json& status) {
  if (status.at("traffic").at("requests") == 0) return "";
  Rows rows{{"PROMPT TOKENS OF", "REQUESTS", "HIT", "NEVER SEEN", "EVICTED", "PASSED OVER", "NO TOKENS", "OUT OF SYNC",
             "PREDICTED EXACTLY"}};
  const auto add = [&](const std::string& name, const json& traffic) {
    const json& tokens = traffic.at("prompt_tokens");
    rows.push_back({name, text(traffic.at("requests")), hit_rate(traffic)});
    for (const char* cause : miss_causes) rows.back().push_back(percent(traffic.at("missed_tokens").at(cause), tokens));
    rows.back().push_back(percent(traffic.at("exact_predictions"), traffic.at("compared_requests")));
  };
  for (const auto& model : status.at("models").items()) add("model " + model.key(), model.value());
  add("the last 5 minutes", status.at("recent_traffic"));
  std::string table = '\n' + format_table(rows);
  if (const json& count = status.at("traffic").at("text_requests"); count != 0) {
    table += fmt::format("{} requests had no tokens, and were routed by the history of their text.\n",
                         count.get<std::uint64_t>());
  }
  return table;
}

/// Ranks that have the same problem, with the same remedy, form one group.
std::vector<std::vector<const json*>> group_problems(const json& problems) {
  std::vector<std::vector<const json*>> groups;
  for (const json& problem : problems) {
    const auto group = std::ranges::find_if(groups, [&](const std::vector<const json*>& each) {
      const json& first = *each.front();
      return problem.contains("worker_id") && first.contains("worker_id") && first.at("code") == problem.at("code") &&
             first.at("severity") == problem.at("severity") && first.at("remedy") == problem.at("remedy");
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(&problem);
  }
  return groups;
}

std::string rank_of(const json& problem) {
  return fmt::format("{} rank {}", text(problem.at("worker_id")), text(problem.at("dp_rank")));
}

std::string problem_list(const json& problems) {
  constexpr std::size_t max_named = 8;
  std::string list = problems.empty() ? "\nNo problems.\n" : "\n";
  for (const auto& group : group_problems(problems)) {
    const json& problem = *group.front();
    const std::string place =
        problem.contains("worker_id") ? fmt::format("worker {} of {}: ", rank_of(problem), model_of(problem)) : "";
    list += printable(fmt::format("{} [{}] {}{}", text(problem.at("severity")), text(problem.at("code")), place,
                                  text(problem.at("cause")))) +
            '\n';
    std::string others;
    for (std::size_t i = 1; i < std::min(group.size(), max_named); ++i)
      others += (i > 1 ? ", " : "") + rank_of(*group[i]);
    if (group.size() > max_named) others += fmt::format(" and {} more", group.size() - max_named);
    if (!others.empty()) list += "  Also " + printable(others) + ".\n";
    if (const std::string remedy = text(problem.at("remedy")); !remedy.empty())
      list += "  " + printable(remedy) + ".\n";
  }
  return list;
}

}  // namespace

std::string format_status(const std::string& body) {
  try {
    const json status = json::parse(body);
    return headline(status) + worker_table(status.at("workers")) +
           departure_table(optional_field(status, "departed_workers")) + traffic_table(status) +
           latency_table(optional_field(status, "recent_requests_by_model")) +
           queue_table(optional_field(status, "pools")) + peer_table(status.at("workers")) +
           error_table(status.at("workers")) + problem_list(status.at("problems"));
  } catch (const json::exception&) {
    throw std::runtime_error("the reply is not that of `kvatlas serve`; check --url");
  }
}

}  // namespace kvatlas
