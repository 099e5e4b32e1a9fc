#include "events/engine/engine_stream.hpp"

#include <kvatlas/events/resume_point.hpp>

#include <algorithm>
#include <deque>
#include <map>
#include <msgpack/pack.hpp>
#include <msgpack/sbuffer.hpp>
#include <random>

#include "base/decode_error.hpp"
#include "events/mirror.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;
using Copies = std::map<std::uint64_t, int>;

// A batch that stores one block of one token.
std::string batch(std::uint64_t name, std::optional<std::uint64_t> parent = {}, std::string_view salt = {}) {
  msgpack::sbuffer buffer;
  msgpack::packer packer(buffer);
  const auto text = [&](std::string_view word) {
    packer.pack_str(word.size()).pack_str_body(word.data(), word.size());
  };
  packer.pack_array(3).pack_double(1.5).pack_array(1).pack_array(salt.empty() ? 5 : 9);
  text("BlockStored");
  packer.pack_array(1).pack_uint64(name);
  parent ? packer.pack_uint64(*parent) : packer.pack_nil();
  packer.pack_array(1).pack_int(7).pack_int(1);
  if (!salt.empty()) {
    packer.pack_nil().pack_nil().pack_nil().pack_array(1).pack_array(1);
    text(salt);
  }
  packer.pack_int(0);
  return {buffer.data(), buffer.size()};
}

struct Follower final : EventSink {
  explicit Follower(bool can_replay = true) : stream(EngineOptions{}, can_replay) {}

  void stored(Tier, std::optional<BlockName>, std::span<const StoredBlock> blocks) override {
    for (const StoredBlock& block : blocks) ++held[static_cast<std::uint64_t>(block.name)];
    last_local = blocks.back().local;
  }
  void stored_by_name(Tier, std::span<const BlockName>) override {}
  void removed(Tier, std::span<const BlockName>) override {}
  void cleared() override { held.clear(); }

  const Copies& copies() {
    events.play(*this);
    events.reset();
    return held;
  }
  void live(std::uint64_t sequence, const std::string& payload) { stream.live(sequence, payload, now, events); }
  std::optional<std::uint64_t> tick(Duration passed) { return stream.tick(now += passed, events); }

  std::string checkpoint() {
    return stream.begin_checkpoint([&](EventSink& sink) {
      for (const auto& [name, count] : copies()) {
        const StoredBlock block{BlockName{name}, LocalHash{name}};
        for (int i = 0; i < count; ++i) sink.stored(Tier::device, std::nullopt, {&block, 1});
      }
    })();
  }

  EngineStream stream;
  EventBatch events;
  Copies held;
  LocalHash last_local{};
  Time now;
};

// An engine and its two sockets, which lose and delay messages while `faulty` is set.
class Simulation {
 public:
  Simulation(unsigned seed, std::size_t buffer_steps) : random_(seed), buffer_steps_(buffer_steps) {}

  void step() {
    if (faulty && chance(30)) publish();
    if (faulty && chance(1)) restart_engine();
    if (faulty && chance(1)) restart_follower();
    while (!live_.empty() && !(faulty && chance(40))) {
      follower->live(live_.front(), history_[live_.front()]);
      live_.pop_front();
    }
    while (!answer_.empty() && !(faulty && chance(10))) {
      const std::uint64_t sequence = answer_.front();
      const std::string payload = sequence == EngineStream::end_of_replay ? "" : history_[sequence];
      follower->stream.replayed(sequence, payload, follower->now, follower->events);
      answer_.pop_front();
    }
    if (const auto first = follower->tick(100ms)) answer(*first);
  }

  void publish() {
    if (!(faulty && chance(15))) live_.push_back(history_.size());
    history_.push_back(batch(++names_));
    truth[names_] = 1;
  }

  bool faulty = true;
  Copies truth;
  std::unique_ptr<Follower> follower = std::make_unique<Follower>();

 private:
  bool chance(unsigned percent) { return random_() % 100 < percent; }

  void answer(std::uint64_t first) {
    answer_.clear();
    first = std::max<std::uint64_t>(first, history_.size() - std::min(history_.size(), buffer_steps_));
    const unsigned loss = faulty && chance(30) ? 20 : 0;
    for (std::uint64_t sequence = first; sequence < history_.size(); ++sequence) {
      if (sequence == first || !chance(loss)) answer_.push_back(sequence);
    }
    if (!chance(loss)) answer_.push_back(EngineStream::end_of_replay);
  }

  void restart_engine() {
    history_.clear();
    truth.clear();
    for (auto unseen = random_() % 30; unseen > 0; --unseen) publish();
    live_.clear();
    answer_.clear();
    follower->stream.link_lost();
  }

  void restart_follower() {
    const std::string checkpoint = follower->checkpoint();
    follower = std::make_unique<Follower>();
    if (chance(30)) restart_engine();
    live_.clear();
    answer_.clear();
    const auto origin = chance(50) ? CheckpointOrigin::file : CheckpointOrigin::sibling;
    follower->stream.restore(checkpoint, origin, follower->now, follower->events);
  }

  std::mt19937 random_;
  const std::size_t buffer_steps_;
  std::uint64_t names_ = 0;
  std::vector<std::string> history_;
  std::deque<std::uint64_t> live_;
  std::deque<std::uint64_t> answer_;
};

}  // namespace

TEST_CASE(
    "engine stream: after any faults it holds each block once, none of an earlier run, and all if it says exact") {
  std::map<StreamState, int> outcomes;
  for (unsigned seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    Simulation simulation(seed, seed % 2 == 0 ? 10000 : 12);
    for (int step = 0; step < 300; ++step) simulation.step();
    simulation.faulty = false;
    for (int step = 0; step < 100; ++step) simulation.step();

    const Copies& held = simulation.follower->copies();
    const Copies& truth = simulation.truth;
    const StreamState state = simulation.follower->stream.state();
    ++outcomes[state];
    REQUIRE(std::includes(truth.begin(), truth.end(), held.begin(), held.end()));
    if (state == StreamState::exact) REQUIRE(held == truth);
    if (!truth.empty()) REQUIRE(held.contains(truth.rbegin()->first));
  }
  CHECK(outcomes[StreamState::recovering] == 0);
  CHECK(outcomes[StreamState::exact] > 300);
  CHECK(outcomes[StreamState::partial] > 50);
}

TEST_CASE("engine stream: a silent replay socket is asked three times, then the gap is lost and the cause is named") {
  Follower follower;
  follower.live(0, batch(1));
  follower.live(2, batch(3));
  int requests = 0;
  for (; follower.stream.state() == StreamState::recovering; requests += follower.tick(100ms).has_value()) {
    REQUIRE(follower.copies() == Copies{{1, 1}});
    REQUIRE(follower.now < Time(7s));
  }
  CHECK(requests == 3);
  CHECK(follower.copies() == Copies{{3, 1}});
  CHECK(follower.stream.state() == StreamState::partial);
  CHECK_THAT(follower.stream.problem(), contains("replay socket does not answer"));
}

TEST_CASE("engine stream: batches that wait for a replay stay within their limit") {
  Follower follower;
  const std::string padding(EngineStream::max_held_bytes / 3, '\0');
  for (const std::uint64_t sequence : {1, 2}) follower.live(sequence, batch(sequence) + padding);
  CHECK(follower.copies().empty());
  follower.live(3, batch(3) + padding);
  CHECK(follower.copies().size() == 3);
}

TEST_CASE("engine stream: a repeated batch is not counted as a second copy") {
  Follower follower(false);
  for (const std::uint64_t sequence : {0, 0, 1, 2, 1, 3}) follower.live(sequence, batch(sequence));
  CHECK(follower.copies() == Copies{{0, 1}, {1, 1}, {2, 1}, {3, 1}});
  CHECK(follower.stream.skipped()[Skip::duplicate] == 2);
}

TEST_CASE("engine stream: batches that came while a sibling's checkpoint was fetched bear it out") {
  Follower sibling(false);
  Follower follower(false);
  follower.stream.await_checkpoint(Time(5s));
  for (const std::uint64_t sequence : {0, 1, 2}) sibling.live(sequence, batch(sequence));
  for (const std::uint64_t sequence : {2, 3}) follower.live(sequence, batch(sequence));
  CHECK(follower.stream.restore(sibling.checkpoint(), CheckpointOrigin::sibling, follower.now, follower.events));
  CHECK(follower.copies() == Copies{{0, 1}, {1, 1}, {2, 1}, {3, 1}});
  CHECK(follower.stream.state() == StreamState::exact);
}

TEST_CASE("engine stream: version 1 of the checkpoint stays as it is, and damage is refused") {
  Follower writer(false);
  writer.live(0, batch(1, {}, "salt"));
  writer.live(1, batch(2));
  const std::string golden = test::read_file(test::source_path("tests/data/engines/checkpoint-v1.bin"));
  CHECK(writer.checkpoint() == golden);

  Follower reader(false);
  const auto restore = [&](EngineStream& stream, std::string_view bytes) {
    return stream.restore(bytes, CheckpointOrigin::file, reader.now, reader.events);
  };
  for (std::size_t place = 1; place < golden.size(); ++place) {
    std::string damaged = golden;
    damaged[place] ^= 1;
    REQUIRE_THROWS_AS(restore(reader.stream, damaged), DecodeError);
    REQUIRE_THROWS_AS(restore(reader.stream, golden.substr(0, place)), DecodeError);
  }
  EngineStream other({.kind = EngineKind::sglang});
  CHECK_THROWS_WITH(restore(other, golden), contains("another engine kind"));

  REQUIRE(restore(reader.stream, golden));
  reader.live(2, batch(3, 1));
  CHECK(reader.copies() == Copies{{1, 1}, {2, 1}, {3, 1}});
  CHECK(reader.last_local == local_hash(std::array<Token, 1>{7}, hash_seed("", "salt")));
}

// A batch in which a window of two blocks, or else the full-attention group, stores one block of one token.
std::string hybrid_batch(bool window, std::uint64_t name, std::optional<std::uint64_t> parent) {
  std::string bytes = batch(name, parent);
  bytes[bytes.find("BlockStored") - 2] = '\x9c';  // the event has 12 fields
  bytes.insert(bytes.size() - 1, window ? "\xc0\xc0\xc0\xc0\x01\xaesliding_window\x03"
                                        : "\xc0\xc0\xc0\xc0\x02\xae"
                                          "full_attention\xc0");
  return bytes;
}

TEST_CASE("engine stream: version 3 of the checkpoint stays readable, and keeps a hybrid model's other groups") {
  Follower writer(false);
  writer.live(0, hybrid_batch(false, 1, {}));
  writer.live(1, hybrid_batch(true, 1, {}));
  const std::string golden = test::read_file(test::source_path("tests/data/engines/checkpoint-v3.bin"));
  CHECK(writer.checkpoint() == golden);

  Follower reader(false);
  REQUIRE(reader.stream.restore(golden, CheckpointOrigin::sibling, reader.now, reader.events));
  SourceInfo info;
  reader.stream.describe(info);
  CHECK(info.needs_resume_points == std::array{true, false, false});
  const auto point = static_cast<std::uint64_t>(resume_point_after(BlockName{2}).name);
  reader.live(2, hybrid_batch(false, 2, 1));
  CHECK_FALSE(reader.copies().contains(point));
  reader.live(3, hybrid_batch(true, 2, 1));
  CHECK(reader.copies().contains(point));
}

TEST_CASE("engine stream: version 2 of the checkpoint stays as it is, and keeps what was inferred") {
  struct Learner {
    void apply(Time now) {
      events.play(mirror);
      stream.learn(prompts, events, now, [this](const auto& change) { change(mirror); });
      events.reset();
    }

    EngineStream stream{EngineOptions{}};
    PromptInbox prompts;
    EventBatch events;
    EventBatch changes;
    Mirror mirror{changes, true};
  };
  Learner writer;
  const std::vector<LocalHash> hashes = local_hashes(std::array<Token, 3>{5, 6, 7}, 1);
  writer.prompts.push(PromptSent{.id = 1, .block_size = 1, .tokens = 3, .hashes = hashes}, Time());
  writer.stream.live(40, batch(3, 2), Time(), writer.events);
  writer.apply(Time());
  const std::string checkpoint = writer.stream.begin_checkpoint([&](EventSink& sink) {
    writer.mirror.dump(writer.events);
    writer.events.play(sink);
  })();
  const std::string golden = test::read_file(test::source_path("tests/data/engines/checkpoint-v2.bin"));
  CHECK(checkpoint == golden);

  Learner reader;
  REQUIRE(reader.stream.restore(golden, CheckpointOrigin::sibling, Time(), reader.events));
  reader.apply(Time());
  CHECK(reader.mirror.knows(BlockName{2}));
  CHECK(reader.mirror.digest() == writer.mirror.digest());
}

}  // namespace kvatlas
