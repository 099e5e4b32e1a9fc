#include "events/engine/polled_events.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>
#include <msgpack/pack.hpp>
#include <vector>

#include "base/decode_error.hpp"

namespace kvatlas {
namespace {

using Element = simdjson::dom::element;
using Array = simdjson::dom::array;

constexpr std::array<std::string_view, tier_count> media{"GPU", "CPU", "DISK"};

/// Nothing if the member is absent or null. Throws simdjson_error if it has another type.
template <typename Value = Element>
std::optional<Value> member(Element object, std::string_view key) {
  Element found;
  if (object.get_object().value()[key].get(found) != simdjson::SUCCESS || found.is_null()) return std::nullopt;
  if constexpr (std::is_same_v<Value, Element>) {
    return found;
  } else {
    return found.get<Value>().value();
  }
}

Tier tier_of_level(std::uint64_t level) { return static_cast<Tier>(std::min<std::uint64_t>(level, tier_count - 1)); }

/// What the blocks of one BlockStored must have in common.
struct Kind {
  Tier tier = Tier::device;
  std::size_t tokens = 0;
  std::string_view salt;
  friend bool operator==(const Kind&, const Kind&) = default;
};

struct Text {
  void write(const char* bytes, std::size_t size) { content.append(bytes, size); }
  std::string content;
};

}  // namespace

/// Writes what one event means in vLLM's format.
class PolledEvents::Batch {
 public:
  explicit Batch(Rank& rank) : rank_(rank) {}

  void add(Element event) {
    try {
      const std::uint64_t window = member<std::uint64_t>(event, "window_size").value_or(rank_.window);
      rank_.window = std::max(rank_.window, window);
      if (window == rank_.window) add_data(event["data"]);
    } catch (const simdjson::simdjson_error&) {
      events_.content.clear();
      count_ = 0;
      begin("BlockStored", 0);  // which a stream counts as malformed
    }
  }

  std::string bytes(double time) const {
    Text head;
    msgpack::packer<Text>(head).pack_array(2).pack_double(time).pack_array(count_);
    return head.content + events_.content;
  }

 private:
  void add_data(Element data) {
    const std::string_view type = data["type"];
    if (type == "created") return created(data["num_blocks_per_cache_level"]);
    if (type == "stored") return stored(data);
    if (type == "updated") return updated(data);
    if (type != "removed") return begin("", 0);
    const Array names = data["block_hashes"];
    for (std::size_t tier = 0; tier <= static_cast<std::size_t>(rank_.lowest_tier); ++tier) {
      begin_in("BlockRemoved", static_cast<Tier>(tier), names.size(), 0);
      for (const Element name : names) write_name(name);
    }
  }

  void created(Array levels) {
    rank_.capacity = {};
    rank_.lowest_tier = Tier::device;
    std::uint64_t level = 0;
    for (const std::uint64_t blocks : levels) {
      if (blocks > 0) rank_.capacity.at(static_cast<std::size_t>(use_level(level))) += blocks;
      ++level;
    }
    begin("AllBlocksCleared", 0);
  }

  void updated(Element data) {
    const auto move = member(data, "cache_level");
    if (!move) return;
    const Tier from = use_level((*move)["old_value"]);
    const Tier to = use_level((*move)["new_value"]);
    if (from == to) return;
    begin_in("BlockStored", to, 1, 0);
    write_name(data["block_hash"]);
    begin_in("BlockRemoved", from, 1, 0);
    write_name(data["block_hash"]);
  }

  void stored(Element data) {
    const std::string_view salt = member<std::string_view>(data, "cache_salt").value_or("");
    std::optional<Element> parent = member(data, "parent_hash");
    std::vector<Element> run;
    Kind kind;
    for (const Element block : Array(data["blocks"])) {
      const Kind own{use_level(member<std::uint64_t>(block, "cache_level").value_or(0)), Array(block["tokens"]).size(),
                     member<std::string_view>(block, "cache_salt").value_or(salt)};
      if (!run.empty() && own != kind) {
        store_run(data, parent, run, kind);
        parent = run.back()["block_hash"];
        run.clear();
      }
      kind = own;
      run.push_back(block);
    }
    if (!run.empty()) store_run(data, parent, run, kind);
  }

  void store_run(Element data, std::optional<Element> parent, const std::vector<Element>& blocks, const Kind& kind) {
    begin_in("BlockStored", kind.tier, blocks.size(), 6);
    for (const Element block : blocks) write_name(block["block_hash"]);
    write("parent_block_hash");
    parent ? write_name(*parent) : static_cast<void>(out_.pack_nil());
    write("block_size").pack_uint64(kind.tokens);
    write("cache_salt");
    write(kind.salt);
    write("lora_name");
    write(member<std::string_view>(data, "lora_name").value_or(""));
    write("token_ids").pack_array(static_cast<std::uint32_t>(blocks.size() * kind.tokens));
    for (const Element block : blocks) {
      for (const Element token : Array(block["tokens"])) out_.pack_int64(token["token_id"]);
    }
    write("extra_keys").pack_array(static_cast<std::uint32_t>(blocks.size()));
    for (const Element block : blocks) write_keys(block);
  }

  /// Whatever decides a block's KV beside its tokens: images, and the rows of a prompt table.
  void write_keys(Element block) {
    std::vector<std::string> keys;
    if (const auto images = member<Array>(block, "mm_keys")) {
      for (const Element image : *images) keys.emplace_back(std::string_view(image["hash"]));
    }
    for (const Element token : Array(block["tokens"])) {
      if (const auto row = member<std::uint64_t>(token, "token_extra_id"); row > 0)
        keys.push_back(std::to_string(*row));
    }
    out_.pack_array(static_cast<std::uint32_t>(keys.size()));
    for (const std::string& key : keys) {
      out_.pack_array(1);
      write(key);
    }
  }

  Tier use_level(std::uint64_t level) {
    rank_.lowest_tier = std::max(rank_.lowest_tier, tier_of_level(level));
    return tier_of_level(level);
  }

  void begin(std::string_view type, std::uint32_t fields) {
    ++count_;
    out_.pack_map(fields + 1);
    write("type");
    write(type);
  }

  /// The caller goes on with the names, and then with the further fields.
  void begin_in(std::string_view type, Tier tier, std::size_t names, std::uint32_t further_fields) {
    begin(type, further_fields + 2);
    write("medium");
    write(media.at(static_cast<std::size_t>(tier)));
    write("block_hashes").pack_array(static_cast<std::uint32_t>(names));
  }

  void write_name(Element name) {
    if (name.is_string()) {
      write(name);
    } else {
      out_.pack_uint64(name.is_uint64() ? std::uint64_t(name) : static_cast<std::uint64_t>(std::int64_t(name)));
    }
  }

  msgpack::packer<Text>& write(std::string_view text) {
    const auto size = static_cast<std::uint32_t>(text.size());
    return out_.pack_str(size).pack_str_body(text.data(), size);
  }

  Rank& rank_;
  Text events_;
  msgpack::packer<Text> out_{events_};
  std::uint32_t count_ = 0;
};

void PolledEvents::read(const std::string& reply, double time, const Take& take) {
  try {
    simdjson::dom::parser parser;
    for (const Element event : Array(parser.parse(reply))) {
      const std::uint64_t id = event["event_id"];
      const std::uint64_t number = member<std::uint64_t>(event, "attention_dp_rank").value_or(0);
      if (number >= max_ranks)
        throw DecodeError(fmt::format("it names rank {}, and the limit is {}", number, max_ranks));
      Rank& rank = ranks_[static_cast<std::uint32_t>(number)];
      // The engine may have restarted with another window.
      if (rank.next_id != id) rank.window = 0;
      rank.next_id = id + 1;
      Batch batch(rank);
      batch.add(event);
      take(static_cast<std::uint32_t>(number), id, batch.bytes(time));
    }
  } catch (const simdjson::simdjson_error&) {
    throw DecodeError("it is not a JSON list of events with an event_id");
  }
}

PolledEvents::Capacity PolledEvents::capacity(std::uint32_t rank) const {
  const auto found = ranks_.find(rank);
  return found == ranks_.end() ? Capacity{} : found->second.capacity;
}

}  // namespace kvatlas
