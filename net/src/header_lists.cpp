#include "net/header_lists.hpp"

#include <fmt/core.h>

namespace kvatlas::http {

std::vector<std::string_view> list_items(Headers headers, std::string_view name) {
  std::vector<std::string_view> items;
  for (const Header& header : headers) {
    if (!equal_ignoring_case(header.name, name)) continue;
    for (std::string_view rest = header.value; !rest.empty();) {
      const std::string_view item = rest.substr(0, rest.find_first_of(", \t"));
      if (!item.empty()) items.push_back(item);
      rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    }
  }
  return items;
}

std::string compression_refusal(Headers headers) {
  // Other values are let through, because some clients put a character set here and send plain text.
  constexpr std::string_view compressions[] = {"gzip", "x-gzip", "deflate", "br", "zstd", "compress", "x-compress"};
  for (const std::string_view coding : list_items(headers, "content-encoding")) {
    if (std::ranges::none_of(compressions, [&](std::string_view each) { return equal_ignoring_case(each, coding); }))
      continue;
    return fmt::format("a body with Content-Encoding: {} cannot be read; send it uncompressed", coding);
  }
  return {};
}

}  // namespace kvatlas::http
