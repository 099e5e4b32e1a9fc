// Makes a prompt's hash safe to write down. Each hash is encrypted with AES, so that whoever guesses a prompt cannot
// confirm the guess without the key. It is thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string_view>

struct evp_cipher_ctx_st;

namespace kvatlas {

class KeyedHash {
 public:
  /// An empty secret stands for a random one that is never stored. Throws std::runtime_error.
  explicit KeyedHash(std::string_view secret);

  /// The result has 53 bits, so that readers which keep JSON numbers as doubles lose no digit.
  std::uint64_t operator()(std::uint64_t hash);

 private:
  std::mutex mutex_;
  std::unique_ptr<evp_cipher_ctx_st, void (*)(evp_cipher_ctx_st*)> cipher_;
};

}  // namespace kvatlas
