// The secret that peers share, and the addresses that are signed with it.
//
// Orders come over NATS, from whoever may publish there. A worker dials only an address that carries the fleet's
// signature, so a forged order cannot make it connect anywhere else.
#pragma once

#include "base/address.hpp"
#include "protocol.hpp"

namespace kvatlas::blockmgr::peer {

/// One rank of one run of a worker.
struct Endpoint {
  HostPort address;
  std::uint64_t epoch = 0;
};

class FleetKey {
 public:
  static constexpr std::size_t min_length = 32;

  /// Throws std::invalid_argument if it is too short.
  explicit FleetKey(std::string secret);

  /// HMAC-SHA-256. Each use has a `purpose` of its own, so that no digest can stand in for another.
  Digest digest(std::string_view purpose, std::string_view message) const;
  /// Its first 64 bits.
  std::uint64_t tag(std::string_view purpose, std::string_view message) const;

  /// "HOST:PORT/EPOCH/SIGNATURE". A PeerInfo::address is these for all ranks, with commas between them.
  std::string sign(const Endpoint& endpoint) const;
  /// Finds one rank in a PeerInfo::address. Throws Error.
  Endpoint verify(std::string_view address, std::uint32_t rank) const;

 private:
  std::string secret_;
};

}  // namespace kvatlas::blockmgr::peer
