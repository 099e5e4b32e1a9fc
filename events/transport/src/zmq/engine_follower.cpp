#include "transport/zmq/engine_follower.hpp"

#include <utility>

#include "base/log.hpp"
#include "transport/zmq/zmq_endpoint.hpp"

namespace kvatlas {
namespace {

/// A batch that grew beyond this, as in a restore, gives its memory back.
constexpr std::size_t max_kept_batch_bytes = std::size_t{1} << 20;

}  // namespace

EngineFollower::EngineFollower(SourceKey key, EngineAddress address, const EngineOptions& engine, Duration forget_after,
                               SocketTurns& turns, Listener listener)
    : key_(std::move(key)),
      address_(std::move(address)),
      engine_(engine),
      forget_after_(forget_after),
      turns_(turns),
      listener_(std::move(listener)) {
  const bool can_replay = !address_.replay_endpoint.empty();
  if (can_replay) check_zmq_endpoint(address_.replay_endpoint, false);
  lanes_.push_back({std::make_unique<EngineStream>(engine_, can_replay)});
}

EngineFollower::~EngineFollower() { close_replay(); }

std::function<std::string()> EngineFollower::begin_checkpoint(std::function<void(EventSink&)> dump) const {
  return lanes_.front().stream->begin_checkpoint(std::move(dump));
}

void EngineFollower::await_checkpoint(Time deadline) { lanes_.front().stream->await_checkpoint(deadline); }

bool EngineFollower::restore(std::string_view checkpoint, CheckpointOrigin origin) {
  const Time now = Clock::now();
  const bool used = lanes_.front().stream->restore(checkpoint, origin, now, lanes_.front().events);
  report(now);
  return used;
}

EngineFollower::Lane& EngineFollower::lane_of(std::optional<std::uint32_t> rank) {
  for (Lane& lane : lanes_) {
    if (!rank || lane.stream->rank().value_or(*rank) == rank) return lane;
  }
  if (lanes_.size() == max_streams) return lanes_.front();
  return lanes_.emplace_back(Lane{std::make_unique<EngineStream>(engine_)});
}

void EngineFollower::receive(const ZmqMessage& message, Time now) {
  link.last_heard = now;
  peer = message.peer;
  EngineStream& first = *lanes_.front().stream;
  if (!message.fault.empty()) return first.undecodable(std::string(message.fault));

  Lane& owner = lane_of(batch_rank(message.payload, first.rank()));
  const bool shared = numbering_.is_shared(message.sequence, lanes_.size());
  for (Lane& lane : lanes_) {
    if (&lane == &owner || shared) lane.stream->live(message.sequence, message.payload, now, lane.events);
  }
}

void EngineFollower::link_lost() {
  peer.reset();
  for (Lane& lane : lanes_) lane.stream->link_lost();
}

void EngineFollower::forget_streams() {
  for (Lane& lane : lanes_) {
    lane.stream = std::make_unique<EngineStream>(engine_, &lane == lanes_.data() && !address_.replay_endpoint.empty());
    lane.events.cleared();
  }
  numbering_ = {};
}

void EngineFollower::start_over() {
  forget_streams();
  link = {};
  peer.reset();
}

void EngineFollower::report(Time now) {
  if (link.connected) link.last_alive = now;
  const bool was_given_up = std::exchange(link.given_up, link.away_for(now) >= forget_after_);
  if (link.given_up && !was_given_up) forget_streams();

  for (std::size_t index = 0; index < lanes_.size(); ++index) {
    Lane& lane = lanes_[index];
    if (const auto first_sequence = lane.stream->tick(now, lane.events)) request_replay(*first_sequence);
    listener_(index, *lane.stream, lane.events, link);
    if (lane.events.size_bytes() > max_kept_batch_bytes) lane.events = {};
    lane.events.reset();
  }
}

void EngineFollower::request_replay(std::uint64_t first_sequence) {
  if (replay_ && replay_->busy()) close_replay();
  try {
    if (!replay_) {
      auto client = std::make_unique<ZmqReplayClient>(address_.replay_endpoint);
      turns_.add(client->descriptor(), [this] { return read_replay(); });
      replay_ = std::move(client);
    }
    replay_->request(first_sequence);
    turns_.give_turn(replay_->descriptor());
  } catch (const std::exception& error) {
    log::warn("worker {}: {}", key_.worker, error.what());
  }
}

bool EngineFollower::read_replay() {
  const Time now = Clock::now();
  Lane& lane = lanes_.front();
  const std::uint64_t batches_before = lane.stream->totals().batches;
  const bool more = replay_->read([&](const ZmqMessage& message) {
    if (replay_tap) replay_tap(message);
    if (message.fault.empty()) {
      lane.stream->replayed(message.sequence, message.payload, now, lane.events);
    } else {
      lane.stream->undecodable(std::string(message.fault));
    }
  });
  if (link.last_alive && lane.stream->totals().batches > batches_before) link.last_alive = now;
  report(now);
  return more;
}

void EngineFollower::close_replay() {
  if (replay_) turns_.remove(replay_->descriptor());
  replay_.reset();
}

}  // namespace kvatlas
