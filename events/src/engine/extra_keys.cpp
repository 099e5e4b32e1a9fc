#include "extra_keys.hpp"

#include "events/block_hashing.hpp"
#include "events/engine/image_hash.hpp"

namespace kvatlas {
namespace {

/// An image is a pair of its identifier and its offset, or in early releases the identifier alone.
std::uint64_t hash_of_key(std::string_view packed) {
  MsgpackReader reader(packed);
  if (reader.array() == 0) return hash_bytes(packed);
  const auto identifier = reader.string();
  return identifier ? image_hash(*identifier) : hash_bytes(packed);
}

}  // namespace

void ExtraKeys::read_entry(MsgpackReader& reader, std::uint32_t block, const EngineEvent& event) {
  const std::uint32_t count = reader.array().value_or(1);
  bool adapter_ahead = !event.lora_name.empty();
  std::string_view packed_salt;
  for (std::uint32_t i = 0; i < count; ++i) {
    const std::string_view packed = reader.skip();
    const auto text = MsgpackReader(packed).string();
    if (adapter_ahead && text == event.lora_name) {
      adapter_ahead = false;
    } else if (text && block == 0 && !event.parent) {
      // Early releases name images by bare strings too. Those come before the salt.
      if (!packed_salt.empty()) keys_.push_back({block, hash_of_key(packed_salt)});
      packed_salt = packed;
      salt_ = *text;
    } else {
      keys_.push_back({block, hash_of_key(packed)});
    }
  }
}

bool ExtraKeys::read(const EngineEvent& event) {
  salt_ = {};
  keys_.clear();
  if (event.packed_extra_keys.empty()) return true;
  MsgpackReader reader(event.packed_extra_keys);
  const auto count = reader.array();
  if (count != 0 && count != event.names.size()) return false;
  for (std::uint32_t block = 0; block < *count; ++block) {
    if (!reader.nil()) read_entry(reader, block, event);
  }
  return true;
}

}  // namespace kvatlas
