// A publisher's state machine: it mirrors one cache, numbers its batches, and answers snapshot requests.
// It does no I/O, reads no clock and is not thread-safe.
#pragma once

#include <functional>
#include <list>

#include "base/time.hpp"
#include "events/mirror.hpp"
#include "events/wire.hpp"

namespace kvatlas {

class Announcer {
 public:
  static constexpr Duration heartbeat_interval = std::chrono::seconds(1);

  /// Sends a message on the source's NATS subject. It may drop the message: routers then see a gap in the numbers.
  using Send = std::function<void(std::string)>;

  Announcer(SourceKey source, SourceInfo info, wire::Epoch epoch, bool count_copies, Send send);

  /// Limits each message to `bytes`, or to 256 KiB if that is less.
  void set_max_message_bytes(std::size_t bytes);

  void apply(const EventBatch& events);
  /// As apply(), for changes that depend on what the mirror holds.
  void edit(const std::function<void(Resolver&)>& change);
  /// Asks routers to report the prompts that they send to this source, and passes the reports to `listener`.
  void listen_for_prompts(PromptListener listener);
  /// Sends a heartbeat at once if more than the load and the rates changed.
  void set_info(const SourceInfo& info);
  void set_load(std::uint32_t running_requests, std::uint32_t waiting_requests);
  void set_rates(const Rates& rates) { info_.rates = rates; }

  /// Sends a heartbeat if one is due, and lets old snapshots go. Returns when the next one is due.
  Time tick(Time now);
  void heartbeat();
  void goodbye();

  /// Takes a message from a router, and returns the reply if it was a snapshot request for this epoch. Throws
  /// DecodeError.
  std::optional<std::string> answer(std::string_view request, Time now);

  const Mirror& mirror() const { return mirror_; }
  std::uint64_t snapshots_served() const { return snapshots_served_; }

 private:
  // Frozen at one sequence number, so that replicas can pull it at their own pace while the cache moves on.
  struct Snapshot {
    std::uint64_t id;
    wire::Message head;
    std::vector<std::string> chunks;
    Time last_used;
    /// The attempts (ChunkId::attempt) that have not fetched the last chunk yet.
    std::vector<std::uint64_t> readers;
  };

  wire::Message message(wire::Kind kind) const;
  void send_changes();
  std::size_t room_for_events(const wire::Message& head) const;
  Snapshot* snapshot_for(const wire::SnapshotRequest& request, Time now);

  SourceKey source_;
  SourceInfo info_;
  wire::Epoch epoch_;
  Send send_;
  PromptListener prompt_listener_;
  std::size_t max_message_bytes_ = 0;

  EventBatch changes_;
  Mirror mirror_;
  std::uint64_t sequence_ = 0;
  std::optional<Time> next_heartbeat_;

  std::list<Snapshot> snapshots_;  // newest last
  std::uint64_t snapshots_made_ = 0;
  std::uint64_t snapshots_served_ = 0;
};

}  // namespace kvatlas
