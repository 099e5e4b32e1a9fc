// A study as text, as JSON and as a page.
#pragma once

#include "tools/sim/study.hpp"

namespace kvatlas::sim {

std::string text_report(const Study& study);
std::string json_report(const Study& study);
/// It needs no other file and holds no script.
std::string html_report(const Study& study);

}  // namespace kvatlas::sim
