// One event as an engine wrote it, whichever generation of the format it is in.
#pragma once

#include <kvatlas/events/types.hpp>

#include <vector>

#include "events/engine/msgpack_reader.hpp"

namespace kvatlas {

/// The string views point into the payload, and the spans into the decoder. A string that is absent is empty.
struct EngineEvent {
  enum class Type : std::uint8_t { unknown, stored, removed, cleared };

  Type type = Type::unknown;
  /// A known field has the wrong type, or a required one is missing.
  bool malformed = false;
  bool has_lora_id = false;
  std::optional<std::uint32_t> sliding_window;
  std::uint32_t block_size = 0;
  std::optional<std::uint32_t> group;
  std::optional<BlockName> parent;
  std::span<const BlockName> names;
  /// If the engine sends pairs of tokens, this holds the first of each pair.
  std::span<const Token> tokens;
  std::string_view medium;
  std::string_view lora_name;
  std::string_view cache_salt;
  std::string_view group_kind;
  std::string_view locality;
  std::string_view owner;
  /// The undecoded msgpack of `block_hashes` and of `extra_keys`.
  std::string_view packed_names;
  std::string_view packed_extra_keys;
  /// The same of `kvatlas_rates`, which the kvatlas connector puts in a removal of no blocks.
  std::string_view packed_rates;
};

class EngineEventDecoder {
 public:
  /// Consumes one value, whatever it is. The result is valid until the next call. Throws DecodeError.
  const EngineEvent& read(MsgpackReader& reader);

 private:
  enum class Field : std::uint8_t;
  static Field field_named(std::string_view key);
  Field field_at(std::uint32_t index) const;
  void read_field(Field field, MsgpackReader& reader);
  bool read_value(Field field, MsgpackReader& reader);
  bool read_names(MsgpackReader& reader);
  bool read_tokens(MsgpackReader& reader);
  bool read_salt_map(MsgpackReader& reader);

  EngineEvent event_;
  std::vector<BlockName> names_;
  std::vector<Token> tokens_;
};

/// Reads a batch up to its events, and returns their number. Throws DecodeError if it is no batch.
std::uint32_t open_batch(MsgpackReader& reader);

}  // namespace kvatlas
