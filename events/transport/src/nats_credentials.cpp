#include "nats_credentials.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "base/environment.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t seed_length = 58;

struct Credentials {
  std::string jwt;
  std::string seed;
};

Credentials read_credentials(const std::string& path) {
  Credentials found;
  std::istringstream words(read_secret_file(path));
  for (std::string word; words >> word;) {
    if (word.starts_with("ey") && std::ranges::count(word, '.') == 2) found.jwt = word;
    if (word.starts_with("SU") && word.size() == seed_length) found.seed = word;
  }
  if (!found.jwt.empty() && !found.seed.empty()) return found;
  throw std::runtime_error(fmt::format("{} is not a NATS credentials file: it has no user {}", path,
                                       found.jwt.empty() ? "JWT" : "NKEY seed"));
}

// libnats frees the texts that its callbacks return.
template <typename Use>
natsStatus with_credentials(const void* path, char** error_text, Use use) {
  try {
    return use(read_credentials(static_cast<const char*>(path)));
  } catch (const std::exception& error) {
    *error_text = strdup(error.what());
    return NATS_ERR;
  }
}

natsStatus give_jwt(char** jwt, char** error_text, void* path) {
  return with_credentials(path, error_text, [&](const Credentials& credentials) {
    *jwt = strdup(credentials.jwt.c_str());
    return *jwt != nullptr ? NATS_OK : NATS_NO_MEMORY;
  });
}

natsStatus sign(char** error_text, unsigned char** signature, int* length, const char* nonce, void* path) {
  return with_credentials(path, error_text, [&](const Credentials& credentials) {
    return nats_Sign(credentials.seed.c_str(), nonce, signature, length);
  });
}

}  // namespace

void check_credentials_file(const std::string& path) {
  try {
    read_credentials(path);
  } catch (const std::runtime_error& error) {
    throw std::invalid_argument(error.what());
  }
}

natsStatus use_credentials_file(natsOptions* options, const std::string& path) {
  char* const closure = const_cast<char*>(path.c_str());
  return natsOptions_SetUserCredentialsCallbacks(options, give_jwt, closure, sign, closure);
}

}  // namespace kvatlas
