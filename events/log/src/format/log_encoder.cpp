#include <openssl/evp.h>

#include <nlohmann/json.hpp>

#include "log_names.hpp"
#include "log_record.hpp"

namespace kvatlas {
namespace {

using Json = nlohmann::ordered_json;

/// The library would write an enumeration as a signed number.
std::uint64_t number(auto hash) { return static_cast<std::uint64_t>(hash); }

Json numbers(std::span<const BlockName> names) {
  Json array = Json::array();
  for (const BlockName name : names) array.push_back(number(name));
  return array;
}

class EventsToJson final : public EventSink {
 public:
  Json events = Json::array();

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    Json names = Json::array();
    Json hashes = Json::array();
    for (const StoredBlock& block : blocks) {
      names.push_back(number(block.name));
      hashes.push_back(number(block.local));
    }
    Json& event = add("stored", tier);
    event["parent"] = parent ? Json(number(*parent)) : Json();
    event["names"] = std::move(names);
    event["hashes"] = std::move(hashes);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    add("stored_by_name", tier)["names"] = numbers(names);
  }
  void removed(Tier tier, std::span<const BlockName> names) override { add("removed", tier)["names"] = numbers(names); }
  void cleared() override { events.emplace_back()["kind"] = "cleared"; }

 private:
  Json& add(const char* kind, Tier tier) {
    Json& event = events.emplace_back();
    event["kind"] = kind;
    event["tier"] = log_tier_names[static_cast<std::size_t>(tier)];
    return event;
  }
};

Json to_json(const EventBatch& events) {
  EventsToJson sink;
  events.play(sink);
  return std::move(sink.events);
}

std::string base64(const std::string& bytes) {
  std::string text((bytes.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()), static_cast<int>(bytes.size())));
  return text;
}

void add_source_key(const SourceKey& key, Json& line) {
  if (!key.model.empty()) line["model"] = key.model;
  if (key.routing_group != SourceKey{}.routing_group) line["routing_group"] = key.routing_group;
  if (!key.worker.empty()) line["worker"] = key.worker;
  if (key.dp_rank != 0) line["dp_rank"] = key.dp_rank;
}

}  // namespace

std::string encode_log_record(const LogRecord& record) {
  Json line;
  line["time"] = format_log_time(record.time.value());
  line["kind"] = log_kind_names[static_cast<std::size_t>(record.kind)];
  add_source_key(record.source, line);
  switch (record.kind) {
    case LogRecord::Kind::start:
      line["format"] = log_format_name;
      line["version"] = log_format_version;
      break;
    case LogRecord::Kind::source:
      line["block_size"] = record.info.block_size;
      line["count_copies"] = record.count_copies;
      line["capacity_blocks"] = record.info.capacity_blocks;
      line["group_blocks"] = record.info.group_blocks;
      line["history_complete"] = record.info.history_complete;
      if (record.info.needs_resume_points != SourceInfo().needs_resume_points) {
        line["needs_resume_points"] = record.info.needs_resume_points;
      }
      if (!record.info.url.empty()) line["url"] = record.info.url;
      break;
    case LogRecord::Kind::snapshot:
      line["part"] = record.part;
      line["last_part"] = record.last_part;
      [[fallthrough]];
    case LogRecord::Kind::events:
      line["events"] = to_json(record.events);
      break;
    case LogRecord::Kind::gap:
      break;
    case LogRecord::Kind::left:
      line["said_goodbye"] = record.said_goodbye;
      break;
    case LogRecord::Kind::frames:
      if (record.engine) line["engine"] = to_string(*record.engine);
      line["topic"] = record.topic;
      line["seq"] = record.sequence.value();
      line["payload_b64"] = base64(record.payload);
      break;
  }
  // Only a topic can fail to be UTF-8.
  return line.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace kvatlas
