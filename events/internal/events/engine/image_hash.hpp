// The hash that stands for an image, a sound or a video in a block's local hash. An engine's events and the replies of
// its render routes name such an input by the same identifier, so both sides take its hash from here.
#pragma once

#include <cstdint>
#include <string_view>

namespace kvatlas {

/// vLLM puts "content:" before a digest and "uuid:" before a client's own id, and may put an adapter before either.
/// These are left out. If the rest starts with 16 hexadecimal digits they are the hash, as Dynamo's clients expect.
std::uint64_t image_hash(std::string_view identifier);

}  // namespace kvatlas
