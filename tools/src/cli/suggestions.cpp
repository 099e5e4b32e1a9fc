#include "suggestions.hpp"

#include <unistd.h>

#include <algorithm>
#include <cctype>

#include "base/log.hpp"

namespace kvatlas::cli {
namespace {

constexpr std::string_view variable_prefix = "KVATLAS_";
constexpr std::size_t max_name_bytes = 128;

/// The publisher and the block manager read these, and an engine often shares its environment with a command.
constexpr std::string_view library_variables[] = {"KVATLAS_MODEL",    "KVATLAS_WORKER",   "KVATLAS_URL",
                                                  "KVATLAS_DP_RANK",  "KVATLAS_REVISION", "KVATLAS_DISK_DIR",
                                                  "KVATLAS_DIRECT_IO"};

/// The part of a name that tells it from others, in lower case and with hyphens between its words.
std::string stem(std::string_view name) {
  if (name.starts_with(variable_prefix)) name.remove_prefix(variable_prefix.size());
  std::string result(name.substr(std::min(name.find_first_not_of('-'), name.size()), max_name_bytes));
  for (char& c : result) c = c == '_' ? '-' : static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

/// The letters to add, drop or change, or the pairs of neighbours to swap, that turn one word into the other.
std::size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector edits(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      std::size_t& best = edits[i][j] = std::max(i, j);
      if (i == 0 || j == 0) continue;
      best = std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1, edits[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        best = std::min(best, edits[i - 2][j - 2] + 1);
    }
  }
  return edits.back().back();
}

/// Whether `longer` is `shorter` with further words at its end, as --token-file is to --token.
bool extends(const std::string& longer, const std::string& shorter) { return longer.starts_with(shorter + '-'); }

/// For a Service named kvatlas or kvatlas-nats, Kubernetes sets KVATLAS_PORT, KVATLAS_NATS_SERVICE_HOST,
/// KVATLAS_PORT_8090_TCP_ADDR and the like.
bool is_set_by_kubernetes(std::string_view name, std::string_view value) {
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (name.ends_with("_SERVICE_HOST") || has("_SERVICE_PORT")) return true;
  if (has("_PORT_") && (has("_TCP") || has("_UDP") || has("_SCTP"))) return true;
  return name.ends_with("_PORT") && value.find("://") != std::string_view::npos;
}

}  // namespace

std::string suggestion(const std::string& typed, const std::vector<std::string>& known) {
  const std::string word = stem(typed);
  const std::size_t most_edits = std::min<std::size_t>(word.size() / 6 + 1, 3);
  const std::string* best = nullptr;
  std::size_t fewest_edits = SIZE_MAX;
  for (const std::string& name : known) {
    const std::string other = stem(name);
    const std::size_t edits = edit_distance(word, other);
    if (edits >= fewest_edits || (edits > most_edits && !extends(word, other) && !extends(other, word))) continue;
    best = &name;
    fewest_edits = edits;
  }
  return best == nullptr ? "" : fmt::format("; did you mean {}?", *best);
}

void warn_of_mistyped_variables(std::vector<std::string> of_this_command,
                                const std::vector<std::string>& of_any_command) {
  of_this_command.emplace_back("KVATLAS_LOG");
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::string name(text.substr(0, text.find('=')));
    const auto is_in = [&](const auto& names) { return std::ranges::count(names, name) > 0; };
    if (!name.starts_with(variable_prefix) || is_set_by_kubernetes(name, text.substr(name.size()))) continue;
    if (is_in(of_this_command) || is_in(of_any_command) || is_in(library_variables)) continue;
    if (const std::string hint = suggestion(name, of_this_command); !hint.empty())
      log::warn("the variable {} has no effect{}", name, hint);
  }
}

}  // namespace kvatlas::cli
