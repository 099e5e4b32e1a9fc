// Results as text for a terminal.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

/// With its control characters escaped, so that users' text can neither forge a line nor steer the terminal.
std::string printable(std::string_view text);

/// Lines of aligned columns. The first row is the heading. A column goes to the right if each of its other cells starts
/// with a digit or is "-" or empty. Cells are made printable.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace kvatlas
