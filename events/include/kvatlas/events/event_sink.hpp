#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <span>

namespace kvatlas {

/// Receives the changes of one cache, in the order in which they happened. Spans are valid only during a call.
///
/// A name is known from its store until it has left every tier. Names resolve across tiers.
class EventSink {
 public:
  virtual ~EventSink() = default;

  /// One chain entered `tier`. Its first block follows `parent`, or starts a prompt if there is none.
  /// A chain whose parent is unknown waits for it.
  virtual void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) = 0;

  /// Blocks that are already known entered `tier`. Unknown names are skipped.
  virtual void stored_by_name(Tier tier, std::span<const BlockName> names) = 0;

  /// Blocks left `tier`. Unknown names are skipped.
  virtual void removed(Tier tier, std::span<const BlockName> names) = 0;

  /// Every tier is now empty.
  virtual void cleared() = 0;
};

}  // namespace kvatlas
