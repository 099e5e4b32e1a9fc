#include "tools/status/status.hpp"

#include <fmt/core.h>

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
  if (rank.at("silent")) return "silent";
  return rank.at("in_service") ? "yes" : "not yet";
}

std::string worker_table(const json& workers) {
  if (workers.empty()) return "";
  Rows rows{{"MODEL", "WORKER", "RANK", "FEED", "STATE", "SERVING", "GPU BLOCKS", "CPU", "DISK", "ACTIVE", "REQUESTS",
             "HITS"}};
  for (const json& worker : workers) {
    for (const json& rank : worker.at("ranks")) {
      const json& blocks = rank.at("blocks");
      const json& traffic = rank.at("traffic");
      rows.push_back({model_of(worker), text(worker.at("worker_id")), text(rank.at("dp_rank")),
                      text(worker.at("source")), text(rank.at("state")), service_of(rank), text(blocks.at("gpu")),
                      text(blocks.at("cpu")), text(blocks.at("disk")), text(rank.at("active_requests")),
                      text(traffic.at("requests")), percent(traffic.at("cached_tokens"), traffic.at("prompt_tokens"))});
    }
  }
  return '\n' + format_table(rows);
}

std::string traffic_table(const json& status) {
  if (status.at("traffic").at("requests") == 0) return "";
  Rows rows{{"PROMPT TOKENS OF", "REQUESTS", "HIT", "NEVER SEEN", "EVICTED", "PASSED OVER", "NO TOKENS", "OUT OF SYNC",
             "PREDICTED EXACTLY"}};
  const auto add = [&](const std::string& name, const json& traffic) {
    const json& tokens = traffic.at("prompt_tokens");
    rows.push_back({name, text(traffic.at("requests")), percent(traffic.at("cached_tokens"), tokens)});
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

std::string problem_list(const json& problems) {
  std::string list = problems.empty() ? "\nNo problems.\n" : "\n";
  for (const json& problem : problems) {
    std::string place;
    if (problem.contains("worker_id")) {
      place = fmt::format("worker {} rank {} of {}: ", text(problem.at("worker_id")), text(problem.at("dp_rank")),
                          model_of(problem));
    }
    list += printable(fmt::format("{} [{}] {}{}", text(problem.at("severity")), text(problem.at("code")), place,
                                  text(problem.at("cause")))) +
            '\n';
    if (const std::string remedy = text(problem.at("remedy")); !remedy.empty())
      list += "  " + printable(remedy) + ".\n";
  }
  return list;
}

}  // namespace

std::string format_status(const std::string& body) {
  try {
    const json status = json::parse(body);
    return headline(status) + worker_table(status.at("workers")) + traffic_table(status) +
           problem_list(status.at("problems"));
  } catch (const json::exception&) {
    throw std::runtime_error("the reply is not that of `kvatlas serve`; check --url");
  }
}

}  // namespace kvatlas
