// A model with sliding-window or Mamba layers cannot continue from every cached prefix. It also needs the window that
// ends there, or the state that was saved there. A place where a tier has all of that is a resume point.
//
// A resume point is announced and removed like a block. It follows the block at whose end it lies, and it has a local
// hash that no tokens produce, so a router that knows nothing of resume points never matches it:
//
//   const StoredBlock point = resume_point_after(name);
//   publisher.stored(Tier::device, name, {&point, 1});
//   publisher.removed(Tier::device, {&point.name, 1});
#pragma once

#include <kvatlas/events/hashing.hpp>

namespace kvatlas {

/// The text "KVRESUME" as a little-endian number. It is part of the wire format.
inline constexpr LocalHash resume_hash{0x454d55534552564bU};

inline StoredBlock resume_point_after(BlockName block) {
  return {name_of(sequence_hash(static_cast<SequenceHash>(block), resume_hash)), resume_hash};
}

}  // namespace kvatlas
