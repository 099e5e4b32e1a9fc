#include "events/engine/image_hash.hpp"

#include <charconv>

#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

/// The adapter can go too, because it is in the seed of every block.
std::string_view without_tag(std::string_view identifier) {
  for (std::string_view rest = identifier; !rest.empty();) {
    const std::size_t colon = rest.find(':');
    if (colon == std::string_view::npos) break;
    const std::string_view word = rest.substr(0, colon);
    rest.remove_prefix(colon + 1);
    if (word == "content" || word == "uuid") return rest;
  }
  return identifier;
}

}  // namespace

std::uint64_t image_hash(std::string_view identifier) {
  constexpr std::size_t digits = 16;
  identifier = without_tag(identifier);
  std::uint64_t number = 0;
  if (identifier.size() >= digits) {
    const char* const end = identifier.data() + digits;
    if (std::from_chars(identifier.data(), end, number, 16).ptr == end) return number;
  }
  return hash_bytes(identifier);
}

}  // namespace kvatlas
