#pragma once

#include <cstdint>
#include <string>

namespace kvatlas::test {

/// Runs workers and replicas through random faults, then stops the faults. Returns what went wrong; nothing if no
/// source was ever wrongly exact, and every index equalled its cache three heartbeats and one transfer later.
///
/// Without `digests`, the network strips the proof from every message, which takes the digest check out.
std::string simulate_faults(std::uint64_t seed, bool digests = true);

}  // namespace kvatlas::test
