#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <span>

namespace kvatlas {

/// Receives the changes of one cache, in the order in which they happened. Spans are valid only during a call.
///
/// A block name is known from the event that stores it until the block has left every tier. A name that was stored in
/// one tier may be used in events about another, also as a parent.
class EventSink {
 public:
  virtual ~EventSink() = default;

  /// Consecutive blocks of one prompt entered `tier`. The first follows `parent`, or starts the prompt if there is no
  /// parent. If the parent is unknown, the blocks are kept aside until it is stored.
  virtual void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) = 0;

  /// Blocks that are already known entered `tier`. Unknown names are skipped.
  virtual void stored_by_name(Tier tier, std::span<const BlockName> names) = 0;

  /// Blocks left `tier`. Unknown names are skipped.
  virtual void removed(Tier tier, std::span<const BlockName> names) = 0;

  /// Every tier is now empty.
  virtual void cleared() = 0;

  /// `tier` is now empty, and the others keep their blocks. A sink that cannot tell its tiers apart forgets them all.
  virtual void cleared_tier(Tier /*tier*/) { cleared(); }
};

}  // namespace kvatlas
