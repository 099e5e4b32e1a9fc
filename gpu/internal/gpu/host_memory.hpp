#pragma once

#include <cstddef>
#include <memory>

namespace kvatlas::gpu {

/// Zeroed pages, aligned to max_alignment. Throws std::runtime_error if this process cannot have so many.
std::shared_ptr<std::byte> allocate_ordinary(std::size_t bytes);

/// The same, page-locked for DMA. Needs a GPU.
std::shared_ptr<std::byte> allocate_pinned(std::size_t bytes, int device);

}  // namespace kvatlas::gpu
