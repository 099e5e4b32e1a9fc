// Reading and writing the protocol's messages.
#pragma once

#include <optional>

#include "ext_proc.pb.h"
#include "net/message.hpp"
#include "routing/openai/model_cards.hpp"

namespace kvatlas::picker {

namespace wire = envoy::service::ext_proc::v3;

/// The views point into the message.
std::vector<http::Header> read_headers(const wire::HttpHeaders& headers);
/// Whether the gateway streams both bodies in full duplex. One that does not say is taken to.
bool is_full_duplex(const wire::ProcessingRequest& message);
/// The endpoints to which the gateway confines the request, if it does.
std::optional<NameSet> read_subset(const wire::ProcessingRequest& message);
/// The endpoint that the reply comes from; empty if the gateway does not say.
std::string read_served_endpoint(const wire::ProcessingRequest& message);

/// Replaces any header of that name.
void set_header(wire::HeaderMutation& changes, std::string_view name, std::string_view value);
/// Names the endpoints, as a header and as metadata, in the answer to a request's headers.
void set_destination(wire::ProcessingResponse& message, std::span<const std::string> endpoints);
wire::HeaderMutation& header_changes(wire::Answer& answer);
/// The piece of a body that the answer has the gateway pass on.
wire::HttpBody& piece_of(wire::Answer& answer);

}  // namespace kvatlas::picker
