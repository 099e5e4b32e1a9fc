#include "routing/openai/form.hpp"

#include <fmt/core.h>

#include <charconv>
#include <optional>

#include "base/request_error.hpp"
#include "base/text.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t npos = std::string_view::npos;
constexpr std::string_view line_end = "\r\n";
/// The standard allows 70. The limit bounds the time that a search for the boundary takes.
constexpr std::size_t max_boundary_bytes = 256;

[[noreturn]] void refuse(std::string_view problem) {
  throw RequestError(400, fmt::format("the body is not a valid multipart form: {}", problem));
}

/// Removes the text up to the first `separator`, and the separator too, and returns the former.
std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + separator.size()));
  return taken;
}

/// Does the same for the first semicolon that is not in quotes.
std::string_view take_parameter(std::string_view& header) {
  std::size_t size = 0;
  for (bool quoted = false; size < header.size() && (quoted || header[size] != ';'); ++size) {
    if (header[size] == '"') quoted = !quoted;
    if (quoted && header[size] == '\\') ++size;
  }
  const std::string_view taken = header.substr(0, size);
  header.remove_prefix(std::min(header.size(), size + 1));
  return taken;
}

/// Finds the last parameter of that name in a header such as `form-data; name="model"`, and strips its quotes.
std::optional<std::string_view> parameter(std::string_view header, std::string_view name) {
  std::optional<std::string_view> found;
  take_parameter(header);
  while (!header.empty()) {
    std::string_view value = take_parameter(header);
    if (!equal_ignoring_case(trimmed(take_until(value, "=")), name)) continue;
    value = trimmed(value);
    const bool quoted = value.size() >= 2 && value.starts_with('"') && value.ends_with('"');
    found = quoted ? value.substr(1, value.size() - 2) : value;
  }
  return found;
}

void read_part(std::string_view part, const FormVisitor& visit) {
  if (part.find("\r\n\r\n") == npos && !part.ends_with(line_end)) refuse("a part's headers do not end");
  std::string_view disposition;
  for (auto line = take_until(part, line_end); !line.empty(); line = take_until(part, line_end)) {
    const bool is_folded = line.starts_with(' ') || line.starts_with('\t');
    if (is_folded || line.find('\n') != npos || line.find('\r') != npos) refuse("a part's header spans several lines");
    if (equal_ignoring_case(take_until(line, ":"), "content-disposition")) disposition = line;
  }
  const auto name = parameter(disposition, "name");
  if (!name) refuse("a part has no name in its Content-Disposition");
  if (!parameter(disposition, "filename")) visit(*name, part);
}

/// Finds the next line that separates two parts or ends the last. A line that only starts like one is content.
std::size_t find_delimiter(std::string_view text, std::string_view delimiter) {
  for (std::size_t at = text.find(delimiter); at != npos; at = text.find(delimiter, at + 1)) {
    const std::string_view after = text.substr(at + delimiter.size());
    if (after.starts_with(line_end) || after.starts_with("--")) return at;
    if (!after.empty() && trimmed(after.substr(0, 1)).empty()) refuse("white space follows a boundary");
  }
  return npos;
}

void read_multipart(std::string_view content_type, std::string_view body, const FormVisitor& visit) {
  const std::string_view boundary = parameter(content_type, "boundary").value_or("");
  if (boundary.empty() || boundary.size() > max_boundary_bytes || boundary.find('\\') != npos) {
    refuse("its Content-Type names no valid boundary");
  }
  const std::string delimiter = fmt::format("\r\n--{}", boundary);
  const std::string_view opening = std::string_view(delimiter).substr(line_end.size());
  const std::size_t start = body.find(opening);
  if (start == npos || (start > 0 && body[start - 1] != '\n')) refuse("it does not start with its boundary");
  body.remove_prefix(start + opening.size());
  while (body.starts_with(line_end)) {
    body.remove_prefix(line_end.size());
    const std::size_t size = find_delimiter(body, delimiter);
    if (size == npos) break;
    read_part(body.substr(0, size), visit);
    body.remove_prefix(size + delimiter.size());
  }
  if (!body.starts_with("--") || body.find(opening) != npos) refuse("it does not end with its closing boundary");
}

/// A malformed escape stays as it is.
std::string url_decoded(std::string_view text) {
  std::string decoded;
  decoded.reserve(text.size());
  while (!text.empty()) {
    unsigned char byte = 0;
    const bool is_escape = text.size() >= 3 && text.front() == '%' &&
                           std::from_chars(text.data() + 1, text.data() + 3, byte, 16).ptr == text.data() + 3;
    const char plain = text.front() == '+' ? ' ' : text.front();
    decoded.push_back(is_escape ? static_cast<char>(byte) : plain);
    text.remove_prefix(is_escape ? 3 : 1);
  }
  return decoded;
}

}  // namespace

FormKind form_kind(std::string_view content_type) {
  constexpr std::string_view multipart = "multipart/";
  const std::string_view type = trimmed(take_until(content_type, ";"));
  if (equal_ignoring_case(type.substr(0, multipart.size()), multipart)) return FormKind::multipart;
  return equal_ignoring_case(type, "application/x-www-form-urlencoded") ? FormKind::url_encoded : FormKind::none;
}

void read_form(std::string_view content_type, std::string_view body, const FormVisitor& visit) {
  if (form_kind(content_type) == FormKind::multipart) return read_multipart(content_type, body, visit);
  while (!body.empty()) {
    std::string_view value = take_until(body, "&");
    const std::string name = url_decoded(take_until(value, "="));
    visit(name, url_decoded(value));
  }
}

}  // namespace kvatlas
