#include "handshake.hpp"

#include <fmt/core.h>
#include <openssl/crypto.h>

#include "base/random.hpp"

namespace kvatlas::blockmgr::peer {

void shake_hands(Stream& stream, Side side, const FleetKey& key, bool wants_tls) {
  const bool is_client = side == Side::client;
  std::array<Hello, 2> hellos;
  Hello& own = hellos[is_client ? 0 : 1];
  Hello& other = hellos[is_client ? 1 : 0];
  own = {.flags = wants_tls ? Hello::wants_tls : 0, .nonce = {random_word(), random_word()}};
  stream.send_all(own);
  stream.receive_all(other);
  if (other.magic != own.magic) throw Error(FetchOutcome::damaged, "it does not speak kvatlas's peer protocol");
  if (other.version != own.version) {
    throw Error(FetchOutcome::wrong_version,
                fmt::format("it speaks version {} of the peer protocol, not {}", other.version, own.version));
  }

  // The proofs cover both hellos, so they cannot be replayed, and nobody in between can switch TLS off.
  const std::string_view greeting(reinterpret_cast<const char*>(hellos.data()), sizeof hellos);
  const Digest own_proof = key.digest(is_client ? "client" : "server", greeting);
  const Digest expected = key.digest(is_client ? "server" : "client", greeting);
  Digest proof{};
  if (is_client) stream.send_all(own_proof);
  stream.receive_all(proof);
  const bool is_proven = CRYPTO_memcmp(proof.data(), expected.data(), proof.size()) == 0;
  // A stranger gets zeros, and so nothing against which to try guesses.
  if (!is_client) stream.send_all(is_proven ? own_proof : Digest{});
  if (!is_proven) throw Error(FetchOutcome::wrong_key, "it has another fleet key");

  if (((own.flags | other.flags) & Hello::wants_tls) != 0) stream.start_tls(side, key.digest("tls", greeting));
}

}  // namespace kvatlas::blockmgr::peer
