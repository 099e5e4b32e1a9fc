// Transfers that need a host thread: every pair of storages that the GPU cannot serve alone.
#pragma once

#include "job.hpp"

namespace kvatlas::gpu {

/// How many of the job's blocks make one task, when `threads` share the work.
std::uint32_t blocks_per_task(const Job& job, std::uint32_t threads);

/// Moves these blocks on the calling thread, and finishes them.
void move_on_host(Job& job, Slice slice);

}  // namespace kvatlas::gpu
