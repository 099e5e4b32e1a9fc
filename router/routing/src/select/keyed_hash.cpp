#include "routing/select/keyed_hash.hpp"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include <array>
#include <cstring>
#include <stdexcept>

namespace kvatlas {

KeyedHash::KeyedHash(std::string_view secret) : cipher_(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free) {
  std::array<unsigned char, 32> key{};
  const int made = secret.empty()
                       ? RAND_bytes(key.data(), static_cast<int>(key.size()))
                       : EVP_Digest(secret.data(), secret.size(), key.data(), nullptr, EVP_sha256(), nullptr);
  if (made != 1 || !cipher_ ||
      EVP_EncryptInit_ex(cipher_.get(), EVP_aes_256_ecb(), nullptr, key.data(), nullptr) != 1) {
    throw std::runtime_error("cannot make a key for the prompts' hashes: OpenSSL offers no AES-256");
  }
}

std::uint64_t KeyedHash::operator()(std::uint64_t hash) {
  constexpr int kept_bits = 53;
  std::array<unsigned char, 16> block{};
  std::memcpy(block.data(), &hash, sizeof hash);
  int size = 0;
  const std::lock_guard lock(mutex_);
  const int done = EVP_EncryptUpdate(cipher_.get(), block.data(), &size, block.data(), static_cast<int>(block.size()));
  std::memcpy(&hash, block.data(), sizeof hash);
  return done == 1 ? hash >> (64 - kept_bits) : 0;
}

}  // namespace kvatlas
