#pragma once

#include <string>

namespace kvatlas {

/// The dashboard as one HTML document, with its style, script and content security policy inside. It holds no data, so
/// it is served without a token; its script asks for one if GET /status wants it.
const std::string& dashboard_page();

}  // namespace kvatlas
