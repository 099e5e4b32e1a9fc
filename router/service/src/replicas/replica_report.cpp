#include "replica_report.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/decode_error.hpp"

namespace kvatlas {
namespace {

using nlohmann::json;

constexpr std::uint64_t format_version = 1;
constexpr std::size_t max_replica_name_bytes = 64;
/// Far above any real load, and low enough that sums over all replicas cannot wrap.
constexpr std::uint64_t max_load = std::uint64_t{1} << 48;

std::uint64_t number(const json& object, const char* name, std::uint64_t most) {
  const auto field = object.find(name);
  if (field == object.end()) return 0;
  if (!field->is_number_unsigned() || field->get<std::uint64_t>() > most) {
    throw DecodeError(fmt::format("{} in a replica's report is not an integer from 0 to {}", name, most));
  }
  return field->get<std::uint64_t>();
}

ReplicaReport::Entry decode_entry(const json& object) {
  return {{object.at("model").get<std::string>(), object.at("group").get<std::string>(),
           object.at("worker").get<std::string>(), static_cast<std::uint32_t>(number(object, "rank", UINT32_MAX))},
          {number(object, "requests", max_load), number(object, "prefill_tokens", max_load),
           number(object, "decode_blocks", max_load)},
          {object.value("drained", false), number(object, "drain_stamp", max_drain_stamp)}};
}

}  // namespace

std::string encode(const ReplicaReport& report) {
  json sources = json::array();
  for (const auto& [key, load, drain] : report.entries) {
    json& source = sources.emplace_back();
    source["model"] = key.model;
    source["group"] = key.routing_group;
    source["worker"] = key.worker;
    source["rank"] = key.dp_rank;
    source["requests"] = load.requests;
    source["prefill_tokens"] = load.prefill_tokens;
    source["decode_blocks"] = load.decode_blocks;
    if (drain.stamp == 0) continue;
    source["drained"] = drain.drained;
    source["drain_stamp"] = drain.stamp;
  }
  json message;
  message["version"] = format_version;
  message["replica"] = report.replica;
  message["part"] = report.part;
  message["sources"] = std::move(sources);
  return message.dump();
}

ReplicaReport decode_replica_report(std::string_view bytes) {
  try {
    const json message = json::parse(bytes);
    if (const std::uint64_t version = number(message, "version", UINT64_MAX); version != format_version) {
      throw DecodeError(fmt::format("a replica's report has version {}; this one reads {}", version, format_version));
    }
    ReplicaReport report{message.at("replica").get<std::string>(),
                         static_cast<std::uint32_t>(number(message, "part", UINT32_MAX))};
    if (report.replica.size() > max_replica_name_bytes) throw DecodeError("a replica's name is too long");
    for (const json& source : message.at("sources").get_ref<const json::array_t&>()) {
      report.entries.push_back(decode_entry(source));
    }
    return report;
  } catch (const json::exception& error) {
    throw DecodeError(fmt::format("a replica's report is malformed: {:.200}", error.what()));
  }
}

}  // namespace kvatlas
