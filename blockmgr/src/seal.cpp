#include <kvatlas/blockmgr/seal.hpp>

#include <openssl/evp.h>

#include <cstring>
#include <memory>
#include <stdexcept>

namespace kvatlas {
namespace {

/// The digest of the parts' bytes, one after the other.
template <typename... Parts>
Seal digest_of(const Parts&... parts) {
  // Looking the algorithm up and making a context would each take longer than the hashing.
  static const EVP_MD* const sha256 = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  thread_local const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  const bool done = context && EVP_DigestInit_ex(context.get(), sha256, nullptr) == 1 &&
                    (... && (EVP_DigestUpdate(context.get(), parts.data(), parts.size() * sizeof(parts[0])) == 1)) &&
                    EVP_DigestFinal_ex(context.get(), digest.data(), nullptr) == 1;
  if (!done) throw std::runtime_error("OpenSSL cannot compute SHA-256");
  Seal seal;
  std::memcpy(seal.words.data(), digest.data(), sizeof seal);
  return seal;
}

}  // namespace

// The first word tells a scope from a block, since no block has 2^64 - 1 tokens.
Seal seal_scope(std::string_view lora_name, std::string_view cache_salt) {
  if (lora_name.empty() && cache_salt.empty()) return {};
  return digest_of(std::array<std::uint64_t, 2>{UINT64_MAX, lora_name.size()}, lora_name, cache_salt);
}

Seal seal_block(Seal before, std::span<const Token> block, HashSeed seed, std::span<const std::uint64_t> extra) {
  const std::array<std::uint64_t, 4> head{block.size(), static_cast<std::uint64_t>(seed), before.words[0],
                                          before.words[1]};
  return digest_of(head, block, extra);
}

}  // namespace kvatlas
