#include "messages.hpp"

#include <fmt/format.h>

#include "base/address.hpp"
#include "net/header_lists.hpp"

namespace kvatlas::picker {
namespace {

constexpr char destination_key[] = "x-gateway-destination-endpoint";
constexpr char subset_key[] = "x-gateway-destination-endpoint-subset";
constexpr char served_key[] = "x-gateway-destination-endpoint-served";
constexpr char balancer_namespace[] = "envoy.lb";
constexpr char subset_namespace[] = "envoy.lb.subset_hint";

// Values of Envoy's enums.
constexpr int full_duplex_streamed = 4;
constexpr int overwrite_if_exists_or_add = 2;

const wire::Value* find_metadata(const wire::ProcessingRequest& message, std::string_view space, std::string_view key) {
  for (const auto& entry : message.metadata_context().filter_metadata()) {
    if (entry.key() != space) continue;
    for (const auto& field : entry.value().fields()) {
      if (field.key() == key) return &field.value();
    }
  }
  return nullptr;
}

/// Empty if the text is not ADDRESS:PORT.
std::string read_endpoint(std::string_view text) try {
  return HostPort::parse(text).numeric_text();
} catch (const std::invalid_argument&) {
  return {};
}

wire::Value& add_field(wire::Struct& fields, const char* key) {
  wire::Struct::Field& field = *fields.add_fields();
  field.set_key(key);
  return *field.mutable_value();
}

}  // namespace

std::vector<http::Header> read_headers(const wire::HttpHeaders& headers) {
  std::vector<http::Header> read;
  for (const wire::HeaderValue& header : headers.headers().headers())
    read.push_back({header.key(), header.raw_value().empty() ? header.value() : header.raw_value()});
  return read;
}

bool is_full_duplex(const wire::ProcessingRequest& message) {
  const wire::ProtocolConfiguration& modes = message.protocol_config();
  return !message.has_protocol_config() ||
         (modes.request_body_mode() == full_duplex_streamed && modes.response_body_mode() == full_duplex_streamed);
}

std::optional<NameSet> read_subset(const wire::ProcessingRequest& message) {
  const wire::Value* value = find_metadata(message, subset_namespace, subset_key);
  if (value == nullptr) return std::nullopt;
  NameSet subset;
  for (const wire::Value& item : value->list_value().values()) subset.insert(read_endpoint(item.string_value()));
  // A filter that copies the subset from a header gives one text, with commas.
  for (const std::string_view item : http::list_items({{subset_key, value->string_value()}}, subset_key))
    subset.insert(read_endpoint(item));
  subset.erase("");
  return subset;
}

std::string read_served_endpoint(const wire::ProcessingRequest& message) {
  const wire::Value* value = find_metadata(message, balancer_namespace, served_key);
  return value == nullptr ? "" : read_endpoint(value->string_value());
}

void set_header(wire::HeaderMutation& changes, std::string_view name, std::string_view value) {
  wire::HeaderValueOption& option = *changes.add_set_headers();
  option.set_append_action(overwrite_if_exists_or_add);
  option.mutable_header()->set_key(std::string(name));
  http::append_header_value(*option.mutable_header()->mutable_raw_value(), value);
}

void set_destination(wire::ProcessingResponse& message, std::span<const std::string> endpoints) {
  const std::string list = fmt::format("{}", fmt::join(endpoints, ","));
  set_header(header_changes(*message.mutable_request_headers()), destination_key, list);
  wire::Struct& balancer = *add_field(*message.mutable_dynamic_metadata(), balancer_namespace).mutable_struct_value();
  add_field(balancer, destination_key).set_string_value(list);
}

wire::HeaderMutation& header_changes(wire::Answer& answer) {
  return *answer.mutable_response()->mutable_header_mutation();
}

wire::HttpBody& piece_of(wire::Answer& answer) {
  return *answer.mutable_response()->mutable_body_mutation()->mutable_streamed_response();
}

}  // namespace kvatlas::picker
