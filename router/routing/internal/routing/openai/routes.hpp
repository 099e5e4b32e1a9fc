// Which of an engine's routes the proxy passes on. It lists those that it does, so that an engine's next
// administration route, or another spelling of a present one, is refused without a change here.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kvatlas {

enum class Route {
  /// These five are routed by their prompts.
  completion,
  chat,
  messages,
  responses,
  /// The engines' own routes for token ids: SGLang's /generate and vLLM's /inference/v1/generate.
  generate,
  /// /v1/responses/ID and /v1/responses/ID/cancel, which go to the worker that made the response.
  stored_response,
  models,
  /// Routed by load alone.
  other,
  /// Under /v1/, but not passed on.
  refused,
  /// Not the proxy's.
  none,
};

Route classify(std::string_view path, std::span<const std::string> pass_routes);

bool is_routed_by_prompt(Route route);

/// Where vLLM turns a request for this route into tokens and image hashes. It is empty unless the route takes a chat.
std::string_view render_path(Route route);

/// The ID in /v1/responses/ID or /v1/responses/ID/cancel; empty for any other path.
std::string_view response_id(std::string_view path);

}  // namespace kvatlas
