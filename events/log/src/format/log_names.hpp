// The words that the log's encoder and decoder share, in the order of their enumerations.
#pragma once

#include <array>
#include <string_view>

namespace kvatlas {

inline constexpr std::string_view log_format_name = "kvatlas-log";
inline constexpr std::array<std::string_view, 7> log_kind_names{"start", "source", "events", "snapshot",
                                                                "gap",   "left",   "frames"};
inline constexpr std::array<std::string_view, 3> log_tier_names{"device", "host", "disk"};

}  // namespace kvatlas
