// The state machine that keeps a catalog equal to the publishers' caches.
// It does no I/O, reads no clock and is not thread-safe.
//
// A stream is the messages of one publisher in one epoch. A source follows at most one stream. Messages carry a proof,
// which holds the publisher's digest. The source is exact only while the latest proof matches the index's own digest;
// otherwise the publisher is asked for a snapshot.
//
// Epochs are random, so a late message from a dead publisher looks like the first one from a new publisher. So a stream
// takes over from a live one only by answering a request. If the replaced stream later answers too, two live publishers
// are using one key.
//
// A relay may die or be stopped while its engine serves on. So a source outlasts its stream for as long as the engine
// is known to live. It is silent meanwhile, and the next stream takes it over.
#pragma once

#include <deque>
#include <random>
#include <unordered_map>
#include <unordered_set>

#include "indexer/recovery.hpp"

namespace kvatlas {

class Sync {
 public:
  /// Sends a message to one epoch's snapshot subject. Any reply must come to receive(). Reports of prompts and orders
  /// to fetch are sent on the threads that route requests, and may come after the Sync is gone.
  using Ask = std::function<void(wire::Epoch, std::string)>;

  Sync(Catalog& catalog, SyncOptions options, std::uint64_t seed, Ask ask, SyncObserver* observer = nullptr);

  /// Takes any message from a publisher.
  void receive(std::string_view bytes, Time now);
  /// Call this many times a second. Silence counts against a source only while the broker answers.
  void tick(Time now, bool broker_answers);

  /// Closes the source. Its present streams are ignored from now on, until readmit().
  void remove(const SourceKey& key);
  void readmit(const SourceKey& key);

  SyncTotals totals() const;

 private:
  struct Stream;

  // The streams that claim one key.
  struct Claim {
    std::shared_ptr<CatalogSource> source;
    Stream* followed = nullptr;
    std::vector<Stream*> streams;
  };

  struct Stream {
    wire::Epoch epoch;
    SourceKey key;
    Claim* claim = nullptr;
    /// The highest number seen.
    std::uint64_t sequence = 0;
    // These two are measured on clock_, which does not advance while the broker is unreachable.
    Duration first_heard{};
    Duration last_heard{};

    bool must_answer = false;  // it was given up before, so messages alone do not show that it lives
    bool replaced = false;     // another stream answered, and was adopted in its place
    bool rival = false;        // it answered after it was replaced
    bool removed = false;
    /// Set if its heartbeats ask for the prompts that are routed to it.
    std::shared_ptr<const PromptListener> prompt_listener;
    bool said_goodbye = false;

    // These apply only to the stream that the source follows.
    bool verified = false;
    bool mid_batch = false;    // the rest of a split batch, with its proof, is still to come
    bool lost_events = false;  // so the source may hold stale blocks
    bool history_complete = true;
    bool blocks_forgotten = false;  // since it was last heard

    std::optional<Recovery> recovery;
    bool queued = false;
    /// Whether a request is worth sending: the stream was heard since the last one that went unanswered.
    bool heard_since_asked = true;
    int attempts = 0;
    bool failing = false;
    Time not_before;
  };

  enum class Fate : std::uint8_t { ended, fell_silent };

  // sync.cpp: messages, and what becomes of streams.
  Stream* stream_of(const wire::Message& message);
  void on_batch(Stream& stream, const wire::Message& batch, Time now);
  void on_heartbeat(Stream& stream, const wire::Message& heartbeat, Time now);
  void offer_prompts(Stream& stream);
  void note_gap(Stream& stream);
  void verify(Stream& stream, const std::optional<wire::Proof>& proof);
  bool adopt(Stream& stream, const SourceInfo& info);
  void describe(Stream& stream, const SourceInfo& info);
  void close_source(Claim& claim, bool said_goodbye);
  void close_mistaken_ranks(const Stream& newcomer, const SourceInfo& info);
  void on_goodbye(Stream& stream);
  bool drop_if_gone(Stream& stream);
  void drop(Stream& stream);
  void refuse(std::string reason);
  bool silent(const Stream& stream) const {
    return stream.said_goodbye || clock_ - stream.last_heard >= options_.silent_after;
  }
  void report(const Claim& claim, const std::function<void(FeedStatus&)>& change = {}) const;

  // sync_snapshots.cpp: asking for snapshots and swapping them in.
  bool wants_snapshot(const Stream& stream) const;
  void consider(Stream& stream, Time now);
  void start_recoveries(Time now);
  void on_chunk(Stream& stream, const wire::Message& chunk, Time now);
  void take_step(Stream& stream, Recovery::Step step, Time now);
  void swap_in(Stream& stream, const wire::Message& last_chunk, Time now);
  void end_recovery(Stream& stream);
  void back_off(Stream& stream, Time now);

  Catalog& catalog_;
  const SyncOptions options_;
  std::mt19937_64 random_;
  Ask ask_;
  SyncObserver* observer_;

  std::unordered_map<wire::Epoch, Stream> streams_;
  std::map<SourceKey, Claim> claims_;
  std::unordered_map<wire::Epoch, Fate> fates_;
  std::deque<wire::Epoch> fates_by_age_;
  std::deque<wire::Epoch> queue_;
  std::unordered_set<wire::Epoch> recovering_;

  Duration clock_{};
  Duration next_sweep_{};
  std::optional<Time> last_tick_;
  bool broker_answers_ = true;
  bool catalog_has_room_ = false;
  SyncTotals totals_;

  wire::Message message_;
  EventBatch events_;
};

}  // namespace kvatlas
