// What the catalog needs of a source that Index::add_source() made, beyond its public methods.
#pragma once

#include <kvatlas/indexer/index.hpp>

#include "events/resolver.hpp"

namespace kvatlas {

/// Runs `change` on the source's blocks, as one write to its index.
void edit_source(Index::Source& source, const std::function<void(Resolver&)>& change);

/// Plays a source's events as they were when it was made. Call it once and soon, from any thread: until then its index
/// frees no runs.
using Dump = std::function<void(EventSink&)>;

/// Holds up the index's writers only while it copies the source's names.
Dump begin_dump(const Index::Source& source);

}  // namespace kvatlas
