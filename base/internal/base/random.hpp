// The project's one source of randomness.
//
// Code that must be repeatable, such as a policy or a simulation, takes a seed instead. A service gets that seed here.
#pragma once

#include <cstdint>

namespace kvatlas {

/// 64 bits from the kernel. It is thread-safe, and a forked child gets other values than its parent.
std::uint64_t random_word();

}  // namespace kvatlas
