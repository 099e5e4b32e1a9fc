// One request on a connection and its reply, as each end carries it out. Both throw Error if the connection is lost.
#pragma once

#include "blocks.hpp"
#include "nixl.hpp"
#include "stream.hpp"

namespace kvatlas::blockmgr::peer {

/// Neither end owns what these refer to.
struct Connection {
  Stream& stream;
  const Blocks& blocks;
  /// Null unless this end has NIXL.
  Nixl* nixl = nullptr;
  /// The name of the source's NIXL agent, at both ends. It is empty until the source has sent its metadata.
  std::string& nixl_peer;
};

/// The source's end. It reads the hashes that follow `request`, and sends what `lend` gives for them.
void answer(const Connection& connection, const Request& request, std::uint64_t epoch, const Lend& lend);

/// The fetching end. It writes each block into the host tier, and adds its seal to `seals` once it has been checked.
FetchOutcome ask(const Connection& connection, std::uint64_t epoch, std::span<const BlockCopy> wanted, Time deadline,
                 std::vector<Seal>& seals);

}  // namespace kvatlas::blockmgr::peer
