// Each end of a new connection proves that it has the fleet key, and they agree on whether to encrypt.
#pragma once

#include "fleet_key.hpp"
#include "stream.hpp"

namespace kvatlas::blockmgr::peer {

/// Throws Error.
void shake_hands(Stream& stream, Side side, const FleetKey& key, bool wants_tls);

}  // namespace kvatlas::blockmgr::peer
