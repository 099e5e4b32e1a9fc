// Headers whose value is a list. HTTP lets a sender spread one list over several lines with the same name.
#pragma once

#include "net/message.hpp"

namespace kvatlas::http {

/// The items of every header of that name, in order.
std::vector<std::string_view> list_items(Headers headers, std::string_view name);

/// Whether a Content-Type is that of server-sent events.
inline bool is_event_stream(std::string_view content_type) { return content_type.starts_with("text/event-stream"); }

/// Why a request whose Content-Encoding names a compression gets 415; empty if it names none.
std::string compression_refusal(Headers headers);

}  // namespace kvatlas::http
