#include "events/wire.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "events/block_hashing.hpp"
#include "wire_bytes.hpp"

namespace kvatlas::wire {
namespace {

constexpr std::string_view magic = "KVA";
constexpr std::uint8_t has_proof = 1;
constexpr std::uint8_t in_engine = 1;
constexpr std::uint8_t history_complete = 2;
constexpr std::uint8_t wants_prompts = 4;
/// This is the device's bit. The next two are those of the host and the disk.
constexpr std::uint8_t needs_resume_points = 8;
constexpr std::uint8_t served = 1;
constexpr std::uint8_t has_cached_tokens = 2;

constexpr std::uint8_t fetches = 1;
constexpr std::uint8_t awaited = 1;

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

std::uint8_t flag(bool set, std::uint8_t bit) { return set ? bit : 0; }

std::string encode_info(const Message& message) {
  const SourceInfo& info = message.info;
  std::string bytes;
  std::uint8_t flags = flag(info.in_engine, in_engine) | flag(info.history_complete, history_complete) |
                       flag(message.wants_prompts, wants_prompts);
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    flags |= flag(info.needs_resume_points[tier], needs_resume_points << tier);
  }
  put(bytes, flags);
  put(bytes, info.block_size);
  put(bytes, info.capacity_blocks);
  put(bytes, info.group_blocks);
  put(bytes, info.running_requests);
  put(bytes, info.waiting_requests);
  put_text(bytes, info.url);
  put_text(bytes, info.problem);
  static_assert(sizeof(Rates) == 12, "it is copied as it is");
  const bool has_peers = !info.peer.address.empty();
  if (info.rates != Rates{} || has_peers) put(bytes, info.rates);
  if (has_peers) {
    put(bytes, flag(info.peer.fetches, fetches));
    put(bytes, info.peer.family);
    put_text(bytes, info.peer.address);
  }
  return bytes;
}

// Later versions may add fields at the end.
void read_info(Reader reader, Message& message) {
  SourceInfo& info = message.info;
  const auto flags = reader.get<std::uint8_t>();
  message.wants_prompts = (flags & wants_prompts) != 0;
  info.in_engine = (flags & in_engine) != 0;
  info.history_complete = (flags & history_complete) != 0;
  info.block_size = reader.get<std::uint32_t>();
  info.capacity_blocks = reader.get<decltype(info.capacity_blocks)>();
  info.group_blocks = reader.get<decltype(info.group_blocks)>();
  info.running_requests = reader.get<std::uint32_t>();
  info.waiting_requests = reader.get<std::uint32_t>();
  info.url = reader.get_text();
  info.problem = reader.get_text();
  info.rates = reader.rest().empty() ? Rates{} : reader.get<Rates>();
  info.peer = {};
  if (!reader.rest().empty()) {
    info.peer.fetches = (reader.get<std::uint8_t>() & fetches) != 0;
    info.peer.family = reader.get<std::uint64_t>();
    info.peer.address = reader.get_text();
  }
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    info.needs_resume_points[tier] = (flags & needs_resume_points << tier) != 0;
  }
}

void put_chunk_id(std::string& bytes, const ChunkId& id) {
  put(bytes, id.attempt);
  put(bytes, id.snapshot);
  put(bytes, id.index);
}

ChunkId read_chunk_id(Reader& reader) {
  return {reader.get<std::uint64_t>(), reader.get<std::uint64_t>(), reader.get<std::uint32_t>()};
}

void put_hashes(std::string& bytes, std::span<const LocalHash> hashes) {
  put(bytes, static_cast<std::uint32_t>(hashes.size()));
  bytes.append(reinterpret_cast<const char*>(hashes.data()), hashes.size_bytes());
}

std::vector<LocalHash> read_hashes(Reader& reader) {
  Reader list(reader.take(std::size_t{reader.get<std::uint32_t>()} * sizeof(LocalHash)));
  std::vector<LocalHash> hashes(list.rest().size() / sizeof(LocalHash));
  for (LocalHash& hash : hashes) hash = list.get<LocalHash>();
  return hashes;
}

PromptSent read_prompt_sent(Reader& reader) {
  PromptSent sent{reader.get<std::uint64_t>(), reader.get<std::uint32_t>(), reader.get<std::uint32_t>(),
                  reader.get<std::uint32_t>(), reader.get<HashSeed>(),      read_hashes(reader),
                  read_hashes(reader)};
  if (sent.block_size == 0 ||
      sent.hashes.size() > std::min<std::size_t>(sent.tokens / sent.block_size, PromptSent::max_blocks) ||
      sent.unsalted_tail.size() > sent.hashes.size()) {
    throw DecodeError("the reported prompt has more blocks than it can have");
  }
  return sent;
}

PromptEnded read_prompt_ended(Reader& reader) {
  PromptEnded end{reader.get<std::uint64_t>()};
  const auto flags = reader.get<std::uint8_t>();
  const auto cached_tokens = reader.get<std::uint32_t>();
  end.served = (flags & served) != 0;
  if ((flags & has_cached_tokens) != 0) end.cached_tokens = cached_tokens;
  return end;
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
  if (has_info(message.kind)) put_text(bytes, encode_info(message));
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
  if (has_info(message.kind)) read_info(Reader(reader.get_text()), message);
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

std::string encode_report(const PromptReport& report) {
  if (const auto* const end = std::get_if<PromptEnded>(&report)) {
    std::string bytes = start(Kind::prompt_ended);
    put(bytes, end->id);
    put<std::uint8_t>(bytes, flag(end->served, served) | flag(end->cached_tokens.has_value(), has_cached_tokens));
    put(bytes, end->cached_tokens.value_or(0));
    return bytes;
  }
  const auto& sent = std::get<PromptSent>(report);
  std::string bytes = start(Kind::prompt_sent);
  put(bytes, sent.id);
  put(bytes, sent.block_size);
  put(bytes, sent.tokens);
  put(bytes, sent.known_blocks);
  put(bytes, sent.seed);
  put_hashes(bytes, sent.hashes);
  put_hashes(bytes, sent.unsalted_tail);
  return bytes;
}

std::optional<PromptReport> decode_report(std::string_view bytes) {
  Reader reader(bytes);
  const Kind kind = read_start(reader);
  if (kind == Kind::prompt_sent) return read_prompt_sent(reader);
  if (kind == Kind::prompt_ended) return read_prompt_ended(reader);
  return std::nullopt;
}

std::string encode(const NumberedOrder& numbered) {
  const FetchOrder& order = numbered.order;
  std::string bytes = start(Kind::fetch_order);
  put(bytes, numbered.id);
  put(bytes, flag(order.awaited, awaited));
  put(bytes, static_cast<std::uint32_t>(order.timeout.count()));
  put(bytes, static_cast<std::uint8_t>(order.sources.size()));
  for (const std::string& source : order.sources) put_text(bytes, source);
  put_hashes(bytes, order.blocks);
  return bytes;
}

std::optional<NumberedOrder> decode_order(std::string_view bytes) {
  Reader reader(bytes);
  if (read_start(reader) != Kind::fetch_order) return std::nullopt;
  NumberedOrder numbered{reader.get<std::uint64_t>()};
  FetchOrder& order = numbered.order;
  order.awaited = (reader.get<std::uint8_t>() & awaited) != 0;
  order.timeout = std::chrono::milliseconds(reader.get<std::uint32_t>());
  order.sources.resize(reader.get<std::uint8_t>());
  for (std::string& source : order.sources) source = reader.get_text();
  order.blocks = read_hashes(reader);
  return numbered;
}

std::string encode(const FetchReply& reply) {
  std::string bytes = start(reply.result ? Kind::fetch_ended : Kind::fetch_taken);
  put(bytes, reply.id);
  if (!reply.result) return bytes;
  put(bytes, reply.result->outcome);
  put(bytes, reply.result->blocks);
  put(bytes, static_cast<std::uint64_t>(reply.result->took.count()));
  return bytes;
}

std::optional<FetchReply> decode_fetch_reply(std::string_view bytes) {
  Reader reader(bytes);
  const Kind kind = read_start(reader);
  if (kind != Kind::fetch_taken && kind != Kind::fetch_ended) return std::nullopt;
  FetchReply reply{reader.get<std::uint64_t>()};
  if (kind == Kind::fetch_taken) return reply;
  // An outcome that a later version has added is some failure.
  const auto outcome = reader.get<std::uint8_t>();
  reply.result = {outcome < fetch_outcome_names.size() ? FetchOutcome{outcome} : FetchOutcome::cancelled,
                  reader.get<std::uint32_t>(), std::chrono::microseconds(reader.get<std::int64_t>())};
  return reply;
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
