// NVIDIA Dynamo's RouterEvent, in JSON and in msgpack.
#pragma once

#include <kvatlas/events/event_sink.hpp>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "events/engine/skips.hpp"

namespace kvatlas {

struct RouterEvent {
  enum class Kind : std::uint8_t { stored, removed, cleared };

  /// An integer id in decimal, or a string id as it is.
  std::string worker;
  std::uint32_t dp_rank = 0;
  std::uint64_t event_id = 0;
  /// Set if the event came in a msgpack envelope.
  std::optional<std::uint64_t> publisher_id;
  /// Whether this is its publisher's first event: its id is 0, or its id is 1 and it opens the envelope numbered 0.
  bool first = false;

  /// Set if the event must not be applied. It still uses up its id.
  std::optional<Skip> skip;
  Kind kind = Kind::cleared;
  Tier tier = Tier::device;
  std::optional<BlockName> parent;
  std::vector<StoredBlock> blocks;
  std::vector<BlockName> names;

  /// Does nothing if `skip` is set.
  void play(EventSink& sink) const;
};

/// Not thread-safe. An event is valid only during the handler's call.
class RouterEventDecoder {
 public:
  using Handler = std::function<void(const RouterEvent&)>;

  RouterEventDecoder();
  ~RouterEventDecoder();

  /// Reads a message: one event or an array of them, as JSON or in a msgpack envelope. Throws DecodeError if it is
  /// neither, or, after handling the others, if an event does not say whose it is.
  void read_message(std::string_view bytes, const Handler& handle);

  /// Reads a line of a Dynamo recorder log, `{"timestamp": MS, "event": EVENT}`. Throws DecodeError.
  void read_log_line(std::string_view line,
                     const std::function<void(std::uint64_t timestamp_ms, const RouterEvent&)>& handle);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Appends one source's events to a JSON array that the caller has opened in `json`, with ids from 0.
/// The format has no store by name, so those are left out.
class RouterEventWriter final : public EventSink {
 public:
  /// `worker_json` is the id as JSON: a number, or a quoted string.
  RouterEventWriter(std::string& json, std::string worker_json, std::uint32_t dp_rank)
      : json_(json), worker_json_(std::move(worker_json)), dp_rank_(dp_rank) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier, std::span<const BlockName>) override {}
  void removed(Tier tier, std::span<const BlockName> names) override;
  void cleared() override;

 private:
  void open(Tier tier);
  void close();

  std::string& json_;
  std::string worker_json_;
  std::uint32_t dp_rank_;
  std::uint64_t next_id_ = 0;
};

}  // namespace kvatlas
