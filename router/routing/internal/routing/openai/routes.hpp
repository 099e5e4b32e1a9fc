// Which of an engine's routes the proxy passes on. It lists those that it does, so that an engine's next
// administration route, or another spelling of a present one, is refused without a change here.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace kvatlas {

enum class Route {
  /// Routed on the engine's tokens.
  completion,
  chat,
  /// Routed on text: /v1/responses and /v1/messages.
  conversation,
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

/// The ID in /v1/responses/ID or /v1/responses/ID/cancel; empty for any other path.
std::string_view response_id(std::string_view path);

}  // namespace kvatlas
