#include "routing/openai/probe_request.hpp"

#include <fmt/core.h>

#include "base/json_text.hpp"

namespace kvatlas {

ProbeKind ProbeKind::like(std::string_view path, bool streamed) {
  constexpr std::string_view chat = R"("messages":[{"role":"user","content":"Hi"}],"max_tokens":2)";
  constexpr ProbeKind kinds[] = {{"/v1/chat/completions", chat},
                                 {"/v1/messages", chat},
                                 {"/v1/responses", R"("input":"Hi","max_output_tokens":2,"store":false)"},
                                 {"/v1/embeddings", R"("input":"Hi")"}};
  ProbeKind found;
  for (const ProbeKind& kind : kinds) {
    if (kind.path == path) found = kind;
  }
  found.streamed = streamed;
  return found;
}

std::string ProbeKind::body(std::string_view model) const {
  return fmt::format(R"({{"model":{},{}{}}})", json_string(model), members, streamed ? R"(,"stream":true)" : "");
}

}  // namespace kvatlas
