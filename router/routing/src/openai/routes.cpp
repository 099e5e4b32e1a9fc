#include "routing/openai/routes.hpp"

#include <algorithm>
#include <cctype>

namespace kvatlas {
namespace {

constexpr std::string_view other_routes[] = {
    "/v1/embeddings",
    "/v1/rerank",
    "/v1/score",
    "/v1/classify",
    "/v1/moderations",
    "/v1/tokenize",
    "/v1/detokenize",
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/images/edits",
    "/v1/images/generations",
    "/v1/messages/count_tokens",
    "/v1/chat/completions/batch",
    "/v1/chat/completions/render",
    "/v1/completions/render",
    "/v2/embed",
    "/v2/rerank",
    "/tokenize",
    "/detokenize",
    "/pooling",
    "/classify",
    "/rerank",
    "/score",
};

}  // namespace

Route classify(std::string_view path, std::span<const std::string> pass_routes) {
  if (path == "/v1/chat/completions") return Route::chat;
  if (path == "/v1/completions") return Route::completion;
  if (path == "/v1/messages") return Route::messages;
  if (path == "/v1/responses") return Route::responses;
  if (path == "/generate" || path == "/inference/v1/generate") return Route::generate;
  if (path == "/v1/models" || path.starts_with("/v1/models/")) return Route::models;
  if (std::ranges::count(other_routes, path) > 0 || std::ranges::count(pass_routes, path) > 0) return Route::other;
  if (!response_id(path).empty()) return Route::stored_response;
  return path.starts_with("/v1/") ? Route::refused : Route::none;
}

bool is_routed_by_prompt(Route route) {
  return route == Route::completion || route == Route::generate || !render_path(route).empty();
}

std::string_view render_path(Route route) {
  if (route == Route::completion) return "/v1/completions/render";
  if (route == Route::chat) return "/v1/chat/completions/render";
  if (route == Route::messages) return "/v1/messages/render";
  if (route == Route::responses) return "/v1/responses/render";
  return {};
}

std::string_view response_id(std::string_view path) {
  constexpr std::string_view prefix = "/v1/responses/";
  constexpr std::string_view cancel = "/cancel";
  if (!path.starts_with(prefix)) return {};
  path.remove_prefix(prefix.size());
  if (path.ends_with(cancel)) path.remove_suffix(cancel.size());
  const auto plain = [](unsigned char c) { return std::isalnum(c) || c == '_' || c == '-'; };
  return std::ranges::all_of(path, plain) ? path : std::string_view();
}

}  // namespace kvatlas
