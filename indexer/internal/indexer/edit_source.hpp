#pragma once

#include <kvatlas/indexer/index.hpp>

#include "events/resolver.hpp"

namespace kvatlas {

/// Runs `change` on the blocks of a source that Index::add_source() made, as one write to its index.
void edit_source(Index::Source& source, const std::function<void(Resolver&)>& change);

}  // namespace kvatlas
