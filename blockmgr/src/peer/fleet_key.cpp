#include "fleet_key.hpp"

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include <charconv>
#include <cstring>

namespace kvatlas::blockmgr::peer {

FleetKey::FleetKey(std::string secret) : secret_(std::move(secret)) {
  if (secret_.size() >= min_length) return;
  throw std::invalid_argument(
      fmt::format("peers need a fleet key of {} characters or more, and this one has {}; give every worker the same "
                  "KVATLAS_FLEET_KEY, such as one made by `openssl rand -hex 32`",
                  min_length, secret_.size()));
}

Digest FleetKey::digest(std::string_view purpose, std::string_view message) const {
  const std::string text = fmt::format("{}\n{}", purpose, message);
  Digest digest{};
  if (HMAC(EVP_sha256(), secret_.data(), static_cast<int>(secret_.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data(), nullptr) == nullptr) {
    throw std::runtime_error("OpenSSL cannot compute an HMAC");
  }
  return digest;
}

std::uint64_t FleetKey::tag(std::string_view purpose, std::string_view message) const {
  std::uint64_t tag = 0;
  std::memcpy(&tag, digest(purpose, message).data(), sizeof tag);
  return tag;
}

std::string FleetKey::sign(const Endpoint& endpoint) const {
  const std::string text = fmt::format("{}/{:016x}", endpoint.address.text(), endpoint.epoch);
  return fmt::format("{}/{:016x}", text, tag("address", text));
}

Endpoint FleetKey::verify(std::string_view address, std::uint32_t rank) const {
  for (; rank > 0; --rank) {
    const std::size_t comma = address.find(',');
    if (comma == std::string_view::npos) throw Error(FetchOutcome::wrong_identity, "the source has fewer ranks");
    address.remove_prefix(comma + 1);
  }
  address = address.substr(0, address.find(','));
  const std::string_view signed_part = address.substr(0, address.rfind('/'));
  const std::string expected = fmt::format("{}/{:016x}", signed_part, tag("address", signed_part));
  if (expected.size() != address.size() || CRYPTO_memcmp(expected.data(), address.data(), address.size()) != 0) {
    throw Error(FetchOutcome::wrong_key, "the source's address is not signed with this worker's fleet key");
  }
  const std::size_t slash = signed_part.rfind('/');
  Endpoint endpoint{HostPort::parse(signed_part.substr(0, slash))};
  std::from_chars(signed_part.data() + slash + 1, signed_part.data() + signed_part.size(), endpoint.epoch, 16);
  return endpoint;
}

}  // namespace kvatlas::blockmgr::peer
