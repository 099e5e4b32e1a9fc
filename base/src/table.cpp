#include "base/table.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

std::size_t characters(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xC0) != 0x80; });
}

bool is_figure(const std::string& cell) { return cell.empty() || cell == "-" || (cell[0] >= '0' && cell[0] <= '9'); }

}  // namespace

std::string format_table(const std::vector<std::vector<std::string>>& rows) {
  struct Column {
    std::size_t width = 0;
    bool figures = true;
  };
  std::vector<Column> columns;
  for (const auto& row : rows) {
    columns.resize(std::max(columns.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) {
      columns[i].width = std::max(columns[i].width, characters(printable(row[i])));
      columns[i].figures &= &row == &rows.front() || is_figure(row[i]);
    }
  }

  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      const std::string padding(columns[i].width - characters(cell), ' ');
      line += (columns[i].figures ? padding + cell : cell + padding) + "  ";
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

}  // namespace kvatlas
