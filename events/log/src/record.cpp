#include "log/record.hpp"

#include <bit>
#include <thread>

#include "base/log.hpp"
#include "base/stop_signal.hpp"
#include "feeds/nats_feed.hpp"
#include "frame_streams.hpp"
#include "log_writer.hpp"
#include "progress.hpp"
#include "transport/zmq/engine_reader.hpp"
#include "transport/zmq/zmq_endpoint.hpp"

namespace kvatlas::logs {
namespace {

using namespace std::chrono_literals;

constexpr auto flush_interval = 100ms;
constexpr auto longest_first_sync = 5s;
constexpr auto longest_last_read = 2s;

/// Where a recording's records come from.
class Input {
 public:
  virtual ~Input() = default;
  virtual void run_until(Time deadline) = 0;
  /// Whether the log has the state that the sources were in when the recording began.
  virtual bool caught_up() const { return true; }
  /// Whether the broker has answered at any time. An engine's socket gives no such sign.
  virtual bool reached() const { return true; }
  /// Why nothing can be recorded; empty if all is well.
  virtual std::string problem() const = 0;
};

class BrokerInput final : public Input {
 public:
  BrokerInput(const RecordOptions& options, Catalog& catalog, LogWriter& writer)
      : catalog_(catalog),
        feed_(open_nats_feed(
            catalog, options.nats,
            {.models = options.model.empty() ? std::vector<std::string>{} : std::vector{options.model}}, &writer)) {}

  void run_until(Time deadline) override {
    std::this_thread::sleep_until(deadline);
    const Feed::Status status = feed_->status();
    reached_ = reached_ || status.connected;
    if (caught_up_ || !status.first_sync_done) return;
    caught_up_ = true;
    log::info("caught up with {} sources", catalog_.sources().size());
  }

  bool caught_up() const override { return caught_up_; }
  bool reached() const override { return reached_; }

  std::string problem() const override {
    const Feed::Status status = feed_->status();
    if (!status.connected) return "the broker does not answer: " + status.last_error;
    if (!catalog_.sources().empty()) return {};
    return status.totals.last_error.empty() ? "no publisher has been heard; check --namespace and --model"
                                            : status.totals.last_error;
  }

 private:
  const Catalog& catalog_;
  std::unique_ptr<Feed> feed_;
  bool caught_up_ = false;
  bool reached_ = false;
};

/// Follows each worker that a topic names. A replay socket belongs to one rank, so with one there is a single follower,
/// which starts at once and takes its name from the first message on either socket.
class EngineInput final : public Input {
 public:
  EngineInput(const RecordOptions& options, Catalog& catalog, LogWriter& writer)
      : options_(options),
        given_{.model = options.model, .worker = options.worker},
        writer_(writer),
        state_(catalog, {}, {&writer}),
        socket_(reader_.tap(options.address, [this](const ZmqMessage& message) { take(message); })) {
    if (options.address.replay_endpoint.empty()) return;
    sole_ = &follow(given_);
    sole_->follower->replay_tap = [this](const ZmqMessage& message) {
      if (message.fault.empty() && message.sequence != EngineStream::end_of_replay) worker_of(message);
    };
  }

  void run_until(Time deadline) override {
    // An idle reader waits for 100 ms, so another round just before the deadline would double the interval.
    do reader_.run();
    while (Clock::now() + 10ms < deadline);
  }

  std::string problem() const override { return socket_.problem(); }

 private:
  struct Worker {
    EngineFollower* follower = nullptr;
    std::optional<SourceKey> key;
    /// One for each of the follower's streams that has had a batch.
    std::map<std::size_t, std::optional<StreamPlayer>> players;
  };

  void take(const ZmqMessage& message) {
    if (!message.fault.empty()) return warn_unreadable(message.fault);
    if (options_.raw) {
      writer_.add({.kind = LogRecord::Kind::frames,
                   .source = given_,
                   .engine = options_.engine.kind,
                   .topic = std::string(message.topic),
                   .payload = std::string(message.payload),
                   .sequence = message.sequence});
    } else if (Worker* worker = worker_of(message)) {
      worker->follower->receive(message, Clock::now());
      worker->follower->report(Clock::now());
    }
  }

  /// Returns null if the topic makes no valid key.
  Worker* worker_of(const ZmqMessage& message) try {
    if (sole_ != nullptr && sole_->key) return sole_;
    const SourceKey key = named_by_topic(given_, message.topic);
    state_.check(key);
    Worker& worker = sole_ != nullptr ? *sole_ : follow(key);
    worker.key = key;
    return &worker;
  } catch (const DecodeError& error) {
    warn_unreadable(error.what());
    return nullptr;
  }

  Worker& follow(const SourceKey& key) {
    Worker& worker = workers_[key];
    if (worker.follower != nullptr) return worker;
    worker.follower = &reader_.add(
        key, options_.address, options_.engine,
        [this, &worker](auto index, auto& stream, auto& events, auto&) { play(worker, index, stream, events); });
    return worker;
  }

  void play(Worker& worker, std::size_t index, const EngineStream& stream, const EventBatch& events) {
    if (!worker.key || stream.totals().batches == 0 || (sole_ != nullptr && index > 0)) return;
    // Rank 0 is assumed until a batch names a rank.
    std::optional<StreamPlayer>& player = worker.players[index];
    if (!player || stream.rank().value_or(player->rank()) != player->rank()) {
      worker.key->dp_rank = stream.rank().value_or(0);
      player.emplace(state_, *worker.key, options_.engine);
    }
    if (!player->play(stream, events)) warn_unreadable(stream.totals().last_error);
  }

  void warn_unreadable(std::string_view why) {
    if (std::has_single_bit(++unreadable_))
      log::warn("messages that could not be read: {}; the last: {}", unreadable_, why);
  }

  const RecordOptions& options_;
  const SourceKey given_;
  LogWriter& writer_;
  LogState state_;
  std::map<SourceKey, Worker> workers_;
  Worker* sole_ = nullptr;
  std::uint64_t unreadable_ = 0;
  EngineReader reader_;
  const ZmqSubscriber& socket_;
};

/// What was sent just before the end is still on its way, and even a brief recording should hold the state.
void read_the_rest(Input& feed, LogWriter& writer, Time start) {
  const Time end = Clock::now() + longest_last_read;
  for (bool more = true; more;) {
    const std::uint64_t lines = writer.lines();
    feed.run_until(Clock::now() + flush_interval);
    writer.flush();
    const Time now = Clock::now();
    more = (writer.lines() > lines && now < end) || (!feed.caught_up() && now < start + longest_first_sync);
  }
}

}  // namespace

void record(const RecordOptions& options) {
  const bool from_engine = !options.address.endpoint.empty();
  if (from_engine) check_zmq_endpoint(options.address.endpoint, options.address.bind);
  if (!options.address.replay_endpoint.empty()) check_zmq_endpoint(options.address.replay_endpoint, false);
  catch_stop_signals();

  Catalog catalog;
  RotatingFileOptions file = options.file;
  file.owner_only = options.raw;
  LogWriter writer(catalog, file);
  std::unique_ptr<Input> feed;
  if (from_engine) {
    feed = std::make_unique<EngineInput>(options, catalog, writer);
  } else {
    feed = std::make_unique<BrokerInput>(options, catalog, writer);
  }
  // Until now the file has been left empty, so that a mistake in the flags does not use up its name.
  writer.flush();
  log::info("recording to {}", options.file.path);

  const Time start = Clock::now();
  const Time end = options.duration > Duration::zero() ? start + options.duration : Time::max();
  for (ProgressTimer timer; !stop_requested() && Clock::now() < end;) {
    feed->run_until(Clock::now() + flush_interval);
    writer.flush();
    if (!timer.due()) continue;
    const std::string problem = feed->problem();
    log::info("{} lines written{}{}", writer.lines(), problem.empty() ? "" : "; ", problem);
  }
  read_the_rest(*feed, writer, start);
  if (const std::string problem = feed->problem(); !problem.empty() && writer.lines() == 1) {
    if (!feed->reached()) throw std::runtime_error("nothing was recorded: " + problem);
    log::warn("{}", problem);
  }
  feed.reset();
  writer.flush();
  log::info("stopped after {} lines", writer.lines());
}

}  // namespace kvatlas::logs
