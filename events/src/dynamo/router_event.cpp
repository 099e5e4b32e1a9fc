#include "events/dynamo/router_event.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <array>
#include <iterator>
#include <limits>
#include <utility>

#include "base/decode_error.hpp"
#include "base/text.hpp"
#include "events/engine/msgpack_reader.hpp"
#include "msgpack_to_json.hpp"

namespace kvatlas {
namespace {

using Element = simdjson::dom::element;

constexpr std::array<std::string_view, tier_count> tier_names{"device", "host_pinned", "disk"};

// Nothing if the member is absent or null.
std::optional<Element> member(Element object, std::string_view key) {
  Element value;
  if (object[key].get(value) != simdjson::SUCCESS || value.is_null()) return std::nullopt;
  return value;
}

template <typename T>
std::optional<T> as(std::optional<Element> element) {
  T value;
  if (!element || element->get(value) != simdjson::SUCCESS) return std::nullopt;
  return value;
}

// Languages without unsigned integers write the same bits as a negative number.
template <typename Hash>
bool read_hash(std::optional<Element> element, Hash& hash) {
  if (const auto number = as<std::uint64_t>(element)) {
    hash = Hash{*number};
    return true;
  }
  const auto negative = as<std::int64_t>(element);
  hash = Hash{static_cast<std::uint64_t>(negative.value_or(0))};
  return negative.has_value();
}

std::optional<Skip> read_stored(Element stored, RouterEvent& event) {
  event.kind = RouterEvent::Kind::stored;
  if (const auto parent = member(stored, "parent_hash")) {
    if (!read_hash(parent, event.parent.emplace())) return Skip::malformed_event;
  } else if (as<std::uint64_t>(member(stored, "start_position")) > 0U) {
    return Skip::unknown_parent;
  }
  const auto blocks = as<simdjson::dom::array>(member(stored, "blocks"));
  if (!blocks) return Skip::malformed_event;
  for (const Element entry : *blocks) {
    StoredBlock& block = event.blocks.emplace_back();
    if (!read_hash(member(entry, "block_hash"), block.name) || !read_hash(member(entry, "tokens_hash"), block.local)) {
      return Skip::malformed_event;
    }
  }
  return std::nullopt;
}

std::optional<Skip> read_removed(Element removed, RouterEvent& event) {
  event.kind = RouterEvent::Kind::removed;
  const auto names = as<simdjson::dom::array>(member(removed, "block_hashes"));
  if (!names) return Skip::malformed_event;
  for (const Element name : *names) {
    if (!read_hash(name, event.names.emplace_back())) return Skip::malformed_event;
  }
  return std::nullopt;
}

std::optional<Tier> tier_named(std::optional<std::string_view> name) {
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    if (name == tier_names[tier]) return static_cast<Tier>(tier);
  }
  return name == "external" ? std::optional(Tier::disk) : std::nullopt;
}

std::optional<Skip> read_change(Element outer, std::optional<Element> data, RouterEvent& event) {
  const auto domain = member(outer, "residency_domain");
  if (domain && as<std::string_view>(domain) != "worker") return Skip::other_owner;
  if (const auto name = member(outer, "storage_tier")) {
    const auto tier = tier_named(as<std::string_view>(name));
    if (!tier) return Skip::unknown_medium;
    event.tier = *tier;
  }
  if (!data) return Skip::malformed_event;
  if (const auto stored = member(*data, "stored")) return read_stored(*stored, event);
  if (const auto removed = member(*data, "removed")) return read_removed(*removed, event);
  event.kind = RouterEvent::Kind::cleared;
  if (as<std::string_view>(data) == "cleared" || (*data)["cleared"].error() == simdjson::SUCCESS) return std::nullopt;
  return Skip::unknown_event;
}

std::string read_worker(std::optional<Element> id) {
  if (const auto number = as<std::uint64_t>(id)) return std::to_string(*number);
  if (const auto number = as<std::int64_t>(id)) return std::to_string(*number);
  if (const auto text = as<std::string_view>(id)) return std::string(*text);
  throw DecodeError("an event has no worker_id that is an integer or a string");
}

void read_event(Element outer, RouterEvent& event) {
  event.worker = read_worker(member(outer, "worker_id"));
  const auto inner = member(outer, "event");
  const auto id = inner ? as<std::uint64_t>(member(*inner, "event_id")) : std::nullopt;
  if (!id) throw DecodeError("an event has no event.event_id that is an unsigned integer");
  event.event_id = *id;
  event.first = *id == 0;
  const auto given_rank = member(*inner, "dp_rank");
  const auto rank = given_rank ? as<std::uint64_t>(given_rank) : 0;
  if (!rank || *rank > std::numeric_limits<std::uint32_t>::max()) {
    throw DecodeError("an event's dp_rank is not an unsigned 32-bit integer");
  }
  event.dp_rank = static_cast<std::uint32_t>(*rank);
  event.tier = Tier::device;
  event.parent.reset();
  event.blocks.clear();
  event.names.clear();
  event.skip = read_change(outer, member(*inner, "data"), event);
}

bool is_msgpack_map(std::string_view bytes) {
  const auto tag = bytes.empty() ? 0 : static_cast<std::uint8_t>(bytes.front());
  return (tag & 0xf0) == 0x80 || tag == 0xde || tag == 0xdf;
}

}  // namespace

void RouterEvent::play(EventSink& sink) const {
  if (skip) return;
  if (kind == Kind::stored) sink.stored(tier, parent, blocks);
  if (kind == Kind::removed) sink.removed(tier, names);
  if (kind == Kind::cleared) sink.cleared();
}

class RouterEventDecoder::Impl {
 public:
  Element parse(std::string_view json) {
    json = without_byte_order_mark(json);
    if (json.empty()) throw DecodeError("the message is empty");
    Element root;
    if (const auto error = parser_.parse(json.data(), json.size()).get(root)) {
      throw DecodeError(fmt::format("not valid JSON: {}", simdjson::error_message(error)));
    }
    return root;
  }

  Element open_envelope(std::string_view bytes) {
    MsgpackReader reader(bytes);
    std::optional<std::string_view> payload;
    event.publisher_id = 0;
    for (std::uint32_t pairs = reader.map().value_or(0); pairs > 0; --pairs) {
      const auto key = MsgpackReader(reader.skip()).string();
      MsgpackReader value(reader.skip());
      if (key == "payload") payload = value.binary();
      if (key == "sequence") opens_stream = value.integer() == 0;
      if (key == "publisher_id") event.publisher_id = value.integer().value_or(0);
    }
    if (!payload) throw DecodeError("the msgpack envelope has no binary payload");
    json_.clear();
    append_msgpack_as_json(*payload, json_);
    return parse(json_);
  }

  RouterEvent event;
  bool opens_stream = false;

 private:
  simdjson::dom::parser parser_;
  std::string json_;
};

RouterEventDecoder::RouterEventDecoder() : impl_(std::make_unique<Impl>()) {}
RouterEventDecoder::~RouterEventDecoder() = default;

void RouterEventDecoder::read_message(std::string_view bytes, const Handler& handle) {
  impl_->event.publisher_id.reset();
  impl_->opens_stream = false;
  const Element root = is_msgpack_map(bytes) ? impl_->open_envelope(bytes) : impl_->parse(bytes);
  std::string fault;
  const auto read = [&](Element element) {
    try {
      read_event(element, impl_->event);
    } catch (const DecodeError& error) {
      fault = error.what();
      return;
    }
    if (std::exchange(impl_->opens_stream, false) && impl_->event.event_id == 1) impl_->event.first = true;
    handle(impl_->event);
  };
  if (const auto events = as<simdjson::dom::array>(root)) {
    for (const Element element : *events) read(element);
  } else {
    read(root);
  }
  if (!fault.empty()) throw DecodeError(fault);
}

void RouterEventDecoder::read_log_line(std::string_view line,
                                       const std::function<void(std::uint64_t, const RouterEvent&)>& handle) {
  const Element root = impl_->parse(line);
  const auto timestamp_ms = as<std::uint64_t>(member(root, "timestamp"));
  const auto event = member(root, "event");
  if (!timestamp_ms || !event) throw DecodeError("a line of a Dynamo log needs a timestamp and an event");
  impl_->event.publisher_id.reset();
  read_event(*event, impl_->event);
  handle(*timestamp_ms, impl_->event);
}

void RouterEventWriter::open(Tier tier) {
  if (!json_.ends_with('[')) json_ += ',';
  fmt::format_to(std::back_inserter(json_), R"({{"worker_id":{},"storage_tier":"{}","event":{{"event_id":{},"data":)",
                 worker_json_, tier_names[static_cast<std::size_t>(tier)], next_id_++);
}

void RouterEventWriter::close() { fmt::format_to(std::back_inserter(json_), R"(,"dp_rank":{}}}}})", dp_rank_); }

void RouterEventWriter::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  open(tier);
  json_ += R"({"stored":{"parent_hash":)";
  json_ += parent ? std::to_string(static_cast<std::uint64_t>(*parent)) : "null";
  json_ += R"(,"blocks":[)";
  for (const StoredBlock& block : blocks) {
    fmt::format_to(std::back_inserter(json_), R"({}{{"block_hash":{},"tokens_hash":{},"mm_extra_info":null}})",
                   &block == blocks.data() ? "" : ",", static_cast<std::uint64_t>(block.name),
                   static_cast<std::uint64_t>(block.local));
  }
  json_ += "]}}";
  close();
}

void RouterEventWriter::removed(Tier tier, std::span<const BlockName> names) {
  open(tier);
  json_ += R"({"removed":{"block_hashes":[)";
  for (const BlockName& name : names) {
    fmt::format_to(std::back_inserter(json_), "{}{}", &name == names.data() ? "" : ",",
                   static_cast<std::uint64_t>(name));
  }
  json_ += "]}}";
  close();
}

void RouterEventWriter::cleared() {
  open(Tier::device);
  json_ += R"("cleared")";
  close();
}

}  // namespace kvatlas
