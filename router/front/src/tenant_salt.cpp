#include "front/tenant_salt.hpp"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "indexer/query/json_reader.hpp"

namespace kvatlas {
namespace {

constexpr std::string_view digest_prefix = "sha256-";
constexpr std::size_t digest_bytes = 32;

/// These are the rules of vLLM's validate_cache_salt(), which counts characters and not bytes.
bool engines_accept(std::string_view salt) {
  constexpr std::ptrdiff_t max_characters = 128;
  constexpr std::string_view forbidden("@/\\\0", 4);
  const auto starts_character = [](unsigned char byte) { return (byte & 0xc0) != 0x80; };
  return !salt.empty() && is_utf8(salt) && salt.find_first_of(forbidden) == std::string_view::npos &&
         std::ranges::count_if(salt, starts_character) <= max_characters;
}

}  // namespace

std::string tenant_salt(std::string_view header_value) {
  // A value that looks like a digest is digested too, or it could be chosen to equal another tenant's salt.
  const bool looks_like_digest =
      header_value.starts_with(digest_prefix) && header_value.size() == digest_prefix.size() + 2 * digest_bytes;
  if (!looks_like_digest && engines_accept(header_value)) return std::string(header_value);

  std::array<unsigned char, digest_bytes> digest{};
  if (EVP_Digest(header_value.data(), header_value.size(), digest.data(), nullptr, EVP_sha256(), nullptr) != 1) {
    throw std::runtime_error("cannot make the tenant's salt: OpenSSL offers no SHA-256");
  }
  std::string salt(digest_prefix);
  for (const unsigned char byte : digest) salt += fmt::format("{:02x}", byte);
  return salt;
}

}  // namespace kvatlas
