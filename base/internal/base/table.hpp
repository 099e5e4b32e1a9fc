// Results as text for a terminal.
#pragma once

#include <vector>

#include "base/text.hpp"

namespace kvatlas {

/// Lines of aligned columns. The first row is the heading. A column goes to the right if each of its other cells starts
/// with a digit or is "-" or empty. Cells are made printable.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace kvatlas
