// A prompt as text, for a request whose tokens cannot be had. A later turn's text starts with that of an earlier one.
#pragma once

#include <string>
#include <string_view>

#include "routing/openai/routes.hpp"

namespace kvatlas {

/// The prompt's texts in order, with a hash in place of each image, and without what the engine leaves out of a prompt.
/// The body must be one that read_inference_request() takes.
std::string read_prompt_text(std::string_view body, Route route = Route::chat, bool drops_billing_header = false);

}  // namespace kvatlas
