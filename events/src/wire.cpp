#include "events/wire.hpp"

#include <fmt/core.h>

#include "events/block_hashing.hpp"
#include "wire_bytes.hpp"

namespace kvatlas::wire {
namespace {

constexpr std::string_view magic = "KVA";
constexpr std::uint8_t has_proof = 1;
constexpr std::uint8_t in_engine = 1;
constexpr std::uint8_t history_complete = 2;

std::string start(Kind kind) {
  std::string bytes(magic);
  put(bytes, version);
  put(bytes, kind);
  return bytes;
}

Kind read_start(Reader& reader) {
  if (!reader.rest().starts_with(magic)) throw DecodeError("this is not a kvatlas message");
  reader.take(magic.size());
  if (const auto found = reader.get<std::uint8_t>(); found != version) {
    throw DecodeError(
        fmt::format("the message has wire version {}, and this program reads {}; upgrade it", found, version));
  }
  return reader.get<Kind>();
}

std::string encode_info(const SourceInfo& info) {
  std::string bytes;
  put(bytes,
      static_cast<std::uint8_t>((info.in_engine ? in_engine : 0) | (info.history_complete ? history_complete : 0)));
  put(bytes, info.block_size);
  put(bytes, info.capacity_blocks);
  put(bytes, info.group_blocks);
  put(bytes, info.running_requests);
  put(bytes, info.waiting_requests);
  put_text(bytes, info.url);
  put_text(bytes, info.problem);
  return bytes;
}

// Later versions may add fields at the end.
void read_info(Reader reader, SourceInfo& info) {
  const auto flags = reader.get<std::uint8_t>();
  info.in_engine = (flags & in_engine) != 0;
  info.history_complete = (flags & history_complete) != 0;
  info.block_size = reader.get<std::uint32_t>();
  info.capacity_blocks = reader.get<decltype(info.capacity_blocks)>();
  info.group_blocks = reader.get<decltype(info.group_blocks)>();
  info.running_requests = reader.get<std::uint32_t>();
  info.waiting_requests = reader.get<std::uint32_t>();
  info.url = reader.get_text();
  info.problem = reader.get_text();
}

void put_chunk_id(std::string& bytes, const ChunkId& id) {
  put(bytes, id.attempt);
  put(bytes, id.snapshot);
  put(bytes, id.index);
}

ChunkId read_chunk_id(Reader& reader) {
  return {reader.get<std::uint64_t>(), reader.get<std::uint64_t>(), reader.get<std::uint32_t>()};
}

bool has_info(Kind kind) { return kind == Kind::heartbeat || kind == Kind::snapshot_chunk; }

}  // namespace

std::string encode(const Message& message) {
  std::string bytes = start(message.kind);
  bytes.reserve(128 + message.events.size());
  put(bytes, static_cast<std::uint8_t>(message.proof ? has_proof : 0));
  put(bytes, message.epoch);
  put(bytes, message.sequence);
  put(bytes, message.proof.value_or(Proof{}));
  put(bytes, message.source.dp_rank);
  put_text(bytes, message.source.model);
  put_text(bytes, message.source.routing_group);
  put_text(bytes, message.source.worker);
  if (has_info(message.kind)) put_text(bytes, encode_info(message.info));
  if (message.kind == Kind::snapshot_chunk) {
    put_chunk_id(bytes, message.chunk);
    put(bytes, message.chunk_count);
  }
  bytes += message.events;
  return bytes;
}

bool decode(std::string_view bytes, Message& message) {
  Reader reader(bytes);
  message.kind = read_start(reader);
  if (message.kind != Kind::batch && message.kind != Kind::goodbye && !has_info(message.kind)) return false;
  const auto flags = reader.get<std::uint8_t>();
  message.epoch = reader.get<Epoch>();
  message.sequence = reader.get<std::uint64_t>();
  message.proof = Proof{reader.get<std::uint64_t>(), reader.get<std::uint64_t>()};
  if ((flags & has_proof) == 0) message.proof.reset();
  message.source.dp_rank = reader.get<std::uint32_t>();
  message.source.model = reader.get_text();
  message.source.routing_group = reader.get_text();
  message.source.worker = reader.get_text();
  if (has_info(message.kind)) read_info(Reader(reader.get_text()), message.info);
  if (message.kind == Kind::snapshot_chunk) {
    message.chunk = read_chunk_id(reader);
    message.chunk_count = reader.get<std::uint32_t>();
  }
  message.events = reader.rest();
  try {
    validate(message.source);
    if (has_info(message.kind)) validate(message.info);
  } catch (const std::invalid_argument& error) {
    throw DecodeError(error.what());
  }
  return true;
}

std::string encode(const SnapshotRequest& request) {
  std::string bytes = start(Kind::snapshot_request);
  put(bytes, request.epoch);
  put_chunk_id(bytes, request.chunk);
  put(bytes, request.least_sequence);
  return bytes;
}

SnapshotRequest decode_request(std::string_view bytes) {
  Reader reader(bytes);
  if (read_start(reader) != Kind::snapshot_request) throw DecodeError("this is not a snapshot request");
  return {reader.get<Epoch>(), read_chunk_id(reader), reader.get<std::uint64_t>()};
}

std::string subject_token(std::string_view text) {
  std::string token;
  for (const char c : text) {
    const bool plain =
        (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
    token += plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  // A whole subject must fit the server's control line, which is 4 KiB by default.
  constexpr std::size_t max_token_bytes = 200;
  return token.empty() || token.size() > max_token_bytes ? fmt::format("~{:016x}", hash_bytes(text)) : token;
}

std::string events_subject(std::string_view name_space, const SourceKey& source) {
  return fmt::format("kvatlas.{}.events.{}.{}.{}", subject_token(name_space), subject_token(source.model),
                     subject_token(source.worker), source.dp_rank);
}

std::string events_pattern(std::string_view name_space, std::string_view model) {
  return fmt::format("kvatlas.{}.events.{}.>", subject_token(name_space), model.empty() ? "*" : subject_token(model));
}

std::string snapshot_subject(std::string_view name_space, Epoch epoch) {
  return fmt::format("kvatlas.{}.snapshot.{:016x}", subject_token(name_space), static_cast<std::uint64_t>(epoch));
}

}  // namespace kvatlas::wire
