#include "engine_event.hpp"

#include <array>

#include "base/decode_error.hpp"
#include "events/block_hashing.hpp"
#include "events/engine/normaliser.hpp"

namespace kvatlas {

// Up to `sliding_window`, these are in the order of a BlockStored array.
enum class EngineEventDecoder::Field : std::uint8_t {
  type,
  names,
  parent,
  tokens,
  block_size,
  lora_id,
  medium,
  lora_name,
  extra_keys,
  group,
  group_kind,
  sliding_window,
  cache_salt,
  locality,
  owner,
  rates,
  unknown,
};

namespace {

using Type = EngineEvent::Type;

Type type_named(std::string_view name) {
  if (name == "BlockRemoved") return Type::removed;
  if (name == "BlockStored") return Type::stored;
  return name == "AllBlocksCleared" ? Type::cleared : Type::unknown;
}

std::optional<BlockName> read_name(MsgpackReader& reader) {
  if (const auto number = reader.integer()) return BlockName{*number};
  auto bytes = reader.binary();
  if (!bytes) bytes = reader.string();
  if (!bytes) return std::nullopt;
  return BlockName{hash_bytes(*bytes)};
}

template <typename Value, typename Target>
bool assign(Target& target, const std::optional<Value>& value) {
  if (value) target = *value;
  return value.has_value();
}

template <typename T>
std::span<T> room_for(std::vector<T>& buffer, std::size_t count) {
  if (buffer.size() < count) buffer.resize(count);
  return std::span(buffer).first(count);
}

// Leaves the reader at the batch's value with this key, or else at this place of its array.
bool find_in_batch(MsgpackReader& reader, std::uint32_t index, std::string_view key) {
  if (const auto length = reader.array()) {
    if (index >= *length) return false;
    reader.skip(index);
    return true;
  }
  for (std::uint32_t pairs = reader.map().value_or(0); pairs > 0; --pairs) {
    const auto name = reader.string();
    if (name == key) return true;
    reader.skip(name ? 1 : 2);
  }
  return false;
}

}  // namespace

EngineEventDecoder::Field EngineEventDecoder::field_named(std::string_view key) {
  if (key == "type") return Field::type;
  if (key == "block_hashes") return Field::names;
  if (key == "parent_block_hash") return Field::parent;
  if (key == "token_ids") return Field::tokens;
  if (key == "block_size") return Field::block_size;
  if (key == "lora_id") return Field::lora_id;
  if (key == "medium") return Field::medium;
  if (key == "lora_name") return Field::lora_name;
  if (key == "extra_keys" || key == "block_mm_infos") return Field::extra_keys;
  if (key == "group_idx") return Field::group;
  if (key == "kv_cache_spec_kind") return Field::group_kind;
  if (key == "kv_cache_spec_sliding_window") return Field::sliding_window;
  if (key == "cache_salt") return Field::cache_salt;
  if (key == "locality") return Field::locality;
  if (key == "kvatlas_rates") return Field::rates;
  return key == "ownership" ? Field::owner : Field::unknown;
}

EngineEventDecoder::Field EngineEventDecoder::field_at(std::uint32_t index) const {
  constexpr std::array removal{Field::type, Field::names, Field::medium, Field::group};
  if (index == 0) return Field::type;
  if (event_.type == Type::removed && index < removal.size()) return removal[index];
  const bool known = event_.type == Type::stored && index <= static_cast<std::uint32_t>(Field::sliding_window);
  return known ? static_cast<Field>(index) : Field::unknown;
}

bool EngineEventDecoder::read_names(MsgpackReader& reader) {
  const std::string_view start = reader.rest();
  const auto count = reader.array();
  if (!count) return false;
  const std::span<BlockName> names = room_for(names_, *count);
  event_.names = names;
  for (BlockName& name : names) {
    if (!assign(name, read_name(reader))) return false;
  }
  event_.packed_names = reader.since(start);
  return true;
}

bool EngineEventDecoder::read_tokens(MsgpackReader& reader) {
  const auto count = reader.array();
  if (!count) return false;
  const std::span<Token> tokens = room_for(tokens_, *count);
  event_.tokens = tokens;
  if (tokens.empty() || !MsgpackReader(reader).array()) return reader.uint32s(tokens);
  for (Token& token : tokens) {
    if (reader.array() != 2 || !assign(token, reader.uint32())) return false;
    reader.skip();
  }
  return true;
}

// SGLang's arrays have {"cache_salt": ...} where vLLM's have the adapter's name.
bool EngineEventDecoder::read_salt_map(MsgpackReader& reader) {
  const auto pairs = reader.map();
  for (std::uint32_t i = 0; i < pairs.value_or(0); ++i) {
    const auto key = reader.string();
    if (key != "cache_salt") {
      reader.skip(key ? 1 : 2);
    } else if (!reader.nil() && !assign(event_.cache_salt, reader.string())) {
      return false;
    }
  }
  return pairs.has_value();
}

bool EngineEventDecoder::read_value(Field field, MsgpackReader& reader) {
  switch (field) {
    case Field::type: {
      const auto name = reader.string();
      event_.type = type_named(name.value_or(""));
      return name.has_value();
    }
    case Field::names:
      return read_names(reader);
    case Field::parent:
      return assign(event_.parent, read_name(reader));
    case Field::tokens:
      return read_tokens(reader);
    case Field::block_size:
      return assign(event_.block_size, reader.uint32());
    case Field::lora_id: {
      const auto id = reader.integer();
      event_.has_lora_id = static_cast<std::int64_t>(id.value_or(0)) > 0;
      return id.has_value();
    }
    case Field::medium:
      return assign(event_.medium, reader.string());
    case Field::lora_name:
      return assign(event_.lora_name, reader.string()) || read_salt_map(reader);
    case Field::extra_keys:
      event_.packed_extra_keys = reader.skip();
      return true;
    case Field::group:
      return assign(event_.group, reader.uint32());
    case Field::group_kind:
      return assign(event_.group_kind, reader.string());
    case Field::sliding_window:
      if (assign(event_.sliding_window, reader.uint32())) return true;
      event_.sliding_window = 0;
      break;
    case Field::rates:
      event_.packed_rates = reader.skip();
      return true;
    case Field::cache_salt:
      return assign(event_.cache_salt, reader.string());
    case Field::locality:
      return assign(event_.locality, reader.string());
    case Field::owner:
      return assign(event_.owner, reader.string());
    case Field::unknown:
      break;
  }
  reader.skip();
  return true;
}

void EngineEventDecoder::read_field(Field field, MsgpackReader& reader) {
  if (reader.nil()) return;
  const MsgpackReader start = reader;
  if (read_value(field, reader)) return;
  event_.malformed = true;
  reader = start;
  reader.skip();
}

const EngineEvent& EngineEventDecoder::read(MsgpackReader& reader) {
  event_ = {};
  if (const auto length = reader.array()) {
    for (std::uint32_t i = 0; i < *length; ++i) read_field(field_at(i), reader);
  } else if (const auto pairs = reader.map()) {
    for (std::uint32_t i = 0; i < *pairs; ++i) {
      const auto key = reader.string();
      if (!key) reader.skip();
      read_field(field_named(key.value_or("")), reader);
    }
  } else {
    read_field(Field::type, reader);
  }
  if (event_.type != Type::cleared && event_.packed_names.empty()) event_.malformed = true;
  return event_;
}

std::uint32_t open_batch(MsgpackReader& reader) {
  const auto count = find_in_batch(reader, 1, "events") ? reader.array() : std::nullopt;
  if (!count) throw DecodeError("the payload is not a msgpack batch of the form [timestamp, events, rank]");
  return *count;
}

std::optional<std::uint32_t> batch_rank(std::string_view payload, std::optional<std::uint32_t> likely) {
  // The rank of a three-element batch is at its end, where a rank below 128 is one byte.
  if (payload.starts_with('\x92')) return std::nullopt;
  if (payload.starts_with('\x93')) {
    const auto last = static_cast<std::uint8_t>(payload.back());
    if (last < 0x80 && last == likely) return likely;
    if (payload.ends_with('\xc0') && !payload.ends_with("\xcc\xc0")) return std::nullopt;
  }
  try {
    MsgpackReader reader(payload);
    MsgpackReader events = reader;
    open_batch(events);
    return find_in_batch(reader, 2, "data_parallel_rank") ? reader.uint32() : std::nullopt;
  } catch (const DecodeError&) {
    return std::nullopt;
  }
}

}  // namespace kvatlas
