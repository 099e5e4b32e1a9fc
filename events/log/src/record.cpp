#include "log/record.hpp"

#include <bit>
#include <thread>

#include "base/log.hpp"
#include "base/stop_signal.hpp"
#include "feeds/nats_feed.hpp"
#include "frame_streams.hpp"
#include "log_writer.hpp"
#include "progress.hpp"
#include "transport/zmq/zmq_socket.hpp"

namespace kvatlas::logs {
namespace {

using namespace std::chrono_literals;

constexpr auto flush_interval = 100ms;
constexpr auto longest_first_sync = 5s;
constexpr auto longest_last_read = 2s;

/// Where a recording's records come from.
class Feed {
 public:
  virtual ~Feed() = default;
  virtual void run_until(Time deadline) = 0;
  /// Whether the log has the state that the sources were in when the recording began.
  virtual bool caught_up() const { return true; }
  /// Whether the broker has answered at any time. An engine's socket gives no such sign.
  virtual bool reached() const { return true; }
  /// Why nothing can be recorded; empty if all is well.
  virtual std::string problem() const = 0;
};

class BrokerFeed final : public Feed {
 public:
  BrokerFeed(const RecordOptions& options, Catalog& catalog, LogWriter& writer)
      : catalog_(catalog),
        feed_(catalog, options.nats,
              {.models = options.model.empty() ? std::vector<std::string>{} : std::vector{options.model}}, &writer) {}

  void run_until(Time deadline) override {
    std::this_thread::sleep_until(deadline);
    const NatsFeed::Status status = feed_.status();
    reached_ = reached_ || status.connected;
    if (caught_up_ || !status.first_sync_done) return;
    caught_up_ = true;
    log::info("caught up with {} sources", catalog_.sources().size());
  }

  bool caught_up() const override { return caught_up_; }
  bool reached() const override { return reached_; }

  std::string problem() const override {
    const NatsFeed::Status status = feed_.status();
    if (!status.connected) return "the broker does not answer: " + status.last_error;
    if (!catalog_.sources().empty()) return {};
    return status.totals.last_error.empty() ? "no publisher has been heard; check --namespace and --model"
                                            : status.totals.last_error;
  }

 private:
  const Catalog& catalog_;
  NatsFeed feed_;
  bool caught_up_ = false;
  bool reached_ = false;
};

class EngineFeed final : public Feed {
 public:
  EngineFeed(const RecordOptions& options, Catalog& catalog, LogWriter& writer)
      : options_(options),
        writer_(writer),
        state_(catalog, {}, {&writer}),
        streams_(state_, options.engine, !options.address.replay_endpoint.empty()),
        subscriber_(options.address.endpoint, options.address.bind),
        frames_{.kind = LogRecord::Kind::frames,
                .source = {.model = options.model, .worker = options.worker},
                .engine = options.engine.kind} {}

  void run_until(Time deadline) override {
    do {
      const bool more_live = subscriber_.read([this](const ZmqMessage& message) { take_live(message); });
      const bool more_replayed =
          replay_ && replay_->read([this](const ZmqMessage& message) { take_replayed(message); });
      if (!options_.address.replay_endpoint.empty()) ask_for_replay();
      if (!more_live && !more_replayed) subscriber_.wait(replay_ && replay_->busy() ? 1ms : 20ms);
    } while (Clock::now() < deadline);
    subscriber_.watch([this](int) {
      if (FrameStream* stream = streams_.only()) stream->link_lost();
    });
  }

  std::string problem() const override { return subscriber_.problem(); }

 private:
  void take_live(const ZmqMessage& message) {
    try {
      if (!message.fault.empty()) throw DecodeError(std::string(message.fault));
      frames_.topic = message.topic;
      frames_.sequence = message.sequence;
      frames_.payload = message.payload;
      if (options_.raw) {
        writer_.add(frames_);
      } else {
        streams_.live(frames_, Clock::now());
      }
    } catch (const DecodeError& error) {
      if (!std::has_single_bit(++unreadable_)) return;
      log::warn("messages that could not be read: {}; the last: {}", unreadable_, error.what());
    }
  }

  void take_replayed(const ZmqMessage& message) {
    if (!message.fault.empty()) return;
    if (!probing_) return streams_.only()->replayed(message.sequence, message.payload, Clock::now());
    if (streams_.only() == nullptr && message.sequence != EngineStream::end_of_replay) take_live(message);
  }

  void ask_for_replay() {
    std::optional<std::uint64_t> first_sequence;
    if (FrameStream* stream = streams_.only()) {
      first_sequence = stream->tick(Clock::now());
    } else if (Clock::now() >= next_probe_) {
      first_sequence = 0;
      next_probe_ = Clock::now() + 2s;
    }
    if (!first_sequence) return;
    probing_ = streams_.only() == nullptr;
    if (!replay_ || replay_->busy()) replay_.emplace(options_.address.replay_endpoint);
    replay_->request(*first_sequence);
  }

  const RecordOptions& options_;
  LogWriter& writer_;
  LogState state_;
  FrameStreams streams_;
  ZmqSubscriber subscriber_;
  LogRecord frames_;
  std::uint64_t unreadable_ = 0;

  std::optional<ZmqReplayClient> replay_;
  /// An idle engine sends nothing, so any one batch is fetched to learn whose stream it is.
  bool probing_ = true;
  Time next_probe_;
};

/// What was sent just before the end is still on its way, and even a brief recording should hold the state.
void read_the_rest(Feed& feed, LogWriter& writer, Time start) {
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
  std::unique_ptr<Feed> feed;
  if (from_engine) {
    feed = std::make_unique<EngineFeed>(options, catalog, writer);
  } else {
    feed = std::make_unique<BrokerFeed>(options, catalog, writer);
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
