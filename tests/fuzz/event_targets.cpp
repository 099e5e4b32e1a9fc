// Our wire format, the engines' batches, Dynamo's events and the relay's checkpoint.
#include <nlohmann/json.hpp>
#include <utility>

#include "events/announcer.hpp"
#include "events/block_hashing.hpp"
#include "events/dynamo/dynamo_stream.hpp"
#include "events/engine/engine_stream.hpp"
#include "events/engine/polled_events.hpp"
#include "events/learning/cache_learner.hpp"
#include "events/src/wire_bytes.hpp"
#include "indexer/sync.hpp"
#include "tests/fuzz/fuzz.hpp"
#include "transport/zmq/zmtp_session.hpp"

namespace kvatlas::fuzz {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;

/// Whatever a decoder lets through, the index and the mirror must take alike.
void apply_everywhere(const EventBatch& events, bool count_copies) {
  Index index;
  const auto source = index.add_source(SourceId{0}, {.count_copies = count_copies});
  events.play(*source);
  EventBatch changes;
  Mirror mirror(changes, count_copies);
  events.play(mirror);
  require(mirror.digest() == source->counts().digest, "the mirror equals the index");

  const auto copy = index.add_source(SourceId{1}, {.count_copies = count_copies});
  source->dump(*copy);
  require(copy->counts().digest == source->counts().digest, "a dump rebuilds its source");
}

std::string msgpack(const json& value) {
  std::string bytes;
  json::to_msgpack(value, bytes);
  return bytes;
}

EventBatch some_events() {
  const auto block = [](std::uint64_t name, std::uint64_t local) {
    return StoredBlock{BlockName{name}, LocalHash{local}};
  };
  EventBatch events;
  events.cleared();
  events.stored(Tier::disk, BlockName{3}, std::array{block(4, 1)});
  events.stored(Tier::device, {}, std::array{block(1, 1), block(2, 2), block(3, 3)});
  events.stored(Tier::device, BlockName{1}, std::array{block(5, 2), block(6, 4)});
  events.stored_by_name(Tier::host, std::array{BlockName{3}});
  events.removed(Tier::device, std::array{BlockName{2}, BlockName{3}});
  return events;
}

const Registration packed_events(
    "wire-events",
    [](std::string_view input) {
      EventBatch events;
      const bool accepted = accepts([&] { wire::unpack_events(input, events); });
      for (const bool count_copies : {false, true}) apply_everywhere(events, count_copies);
      return accepted;
    },
    [] { return wire::pack_events(some_events(), 4096); });

const SourceKey some_key{.model = "m", .worker = "w"};

const Registration messages(
    "wire-messages",
    [](std::string_view input) {
      Catalog catalog;
      Sync sync(catalog, {}, 1, [](wire::Epoch, const std::string&) {});
      Time now;
      for (const std::string& message : split(input)) {
        sync.receive(message, now);
        sync.tick(now += 300ms, true);
      }
      return sync.totals().undecodable == 0;
    },
    [] {
      // A whole first sync, so that the snapshot answers the very request that the target's Sync will make.
      Seeds said;
      Seeds asked;
      Catalog catalog;
      Sync sync(catalog, {}, 1, [&](wire::Epoch, std::string request) { asked.push_back(std::move(request)); });
      Announcer announcer(some_key, {.block_size = 4, .url = "http://w"}, wire::Epoch{7}, false,
                          [&](std::string message) { said.push_back(std::move(message)); });
      announcer.apply(some_events());
      announcer.heartbeat();
      Time now;
      for (std::size_t next = 0; next < said.size(); ++next) {
        sync.receive(said[next], now);
        sync.tick(now += 300ms, true);
        for (const std::string& request : std::exchange(asked, {}))
          said.push_back(announcer.answer(request, now).value());
      }
      announcer.apply(some_events());
      announcer.goodbye();
      return Seeds{join(said)};
    });

const Registration snapshot_requests(
    "wire-requests",
    [](std::string_view input) {
      Announcer announcer(some_key, {.block_size = 4}, wire::Epoch{7}, false, [](const std::string&) {});
      announcer.apply(some_events());
      PromptInbox prompts(std::chrono::seconds(1));
      announcer.listen_for_prompts([&](PromptReport report) { prompts.push(std::move(report), Time()); });
      NormaliserState salts;
      CacheLearner learner(salts);
      EventBatch orphan;
      orphan.stored(Tier::device, BlockName{98}, std::array{StoredBlock{BlockName{99}, LocalHash{3}}});
      announcer.apply(orphan);
      return accepts([&] {
        for (const std::string& request : split(input)) {
          if (!wire::decode_order(request)) announcer.answer(request, Time());
          learner.take_reports(prompts);
          learner.learn(orphan, Time(), std::bind_front(&Announcer::edit, &announcer));
        }
      });
    },
    [] {
      return Seeds{
          join({wire::encode(wire::NumberedOrder{1, {{LocalHash{1}}, {"source"}}})}),
          join({wire::encode(wire::SnapshotRequest{wire::Epoch{7}, {1, 0, 0}}),
                wire::encode(wire::SnapshotRequest{wire::Epoch{7}, {1, 1, 1}, 1})}),
          join({wire::encode_report(PromptSent{1, 4, 9, 0, HashSeed{5}, {LocalHash{1}, LocalHash{2}}, {LocalHash{3}}}),
                wire::encode_report(PromptEnded{1, true, 0})})};
    });

Seeds engine_batches() {
  json with_bytes =
      json::parse(R"([1.5, [["BlockStored", [0], null, [[1,2],[2,3]], 2, null, "GPU", {"cache_salt": "s"}]]])");
  with_bytes[1][0][1][0] = json::binary(std::vector<std::uint8_t>(32, 7));
  return {msgpack(json::parse(R"([1.5, [["BlockStored", [1, -2], null, [1,300,70000,4], 2, null, "GPU"]], 0])")),
          msgpack(json::parse(R"([1.5, [
            {"type": "BlockStored", "block_hashes": [3], "parent_block_hash": 1, "token_ids": [5,6], "block_size": 2,
             "lora_id": 1, "medium": "GPU", "lora_name": "a", "extra_keys": [["a", ["image", 0], "salt"]],
             "group_idx": 0, "kv_cache_spec_kind": "full_attention", "locality": "LOCAL"},
            {"type": "BlockStored", "block_hashes": [3], "token_ids": [], "block_size": 0, "medium": "CPU"},
            {"type": "BlockStored", "block_hashes": [4], "token_ids": [1,300,70000,4], "block_size": 4, "medium": "STORAGE"},
            {"type": "BlockStored", "block_hashes": [1], "token_ids": [1,2,3,4], "block_size": 2, "group_idx": 1,
             "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 4},
            {"type": "BlockStored", "block_hashes": [1, 3], "token_ids": [], "block_size": 0, "medium": "CPU", "group_idx": 1},
            {"type": "BlockStored", "block_hashes": [3], "token_ids": [], "block_size": 2, "group_idx": 2,
             "kv_cache_spec_kind": "mamba"},
            {"type": "BlockRemoved", "block_hashes": [], "kvatlas_rates": {"prefill": 1.5, "host": 9}},
            {"type": "BlockRemoved", "block_hashes": [18446744073709551614], "medium": "GPU", "group_idx": 0}], 0])")),
          msgpack(with_bytes), msgpack(json::parse(R"([1.5, [["AllBlocksCleared"], ["BlockRemoved", [1], "GPU"]]])"))};
}

// A message's first byte gives its sequence number, and whether it is replayed.
const Registration engine(
    "engine-batches",
    [](std::string_view input) {
      EngineStream stream({}, true);
      EventBatch events;
      Time now;
      for (const std::string& message : split(input)) {
        if (message.empty()) continue;
        const std::vector<char> bytes(message.begin() + 1, message.end());
        const std::string_view payload(bytes.data(), bytes.size());
        const std::uint64_t sequence = message[0] & 15;
        batch_rank(payload, 0);
        if ((message[0] & 16) == 0) {
          stream.live(sequence, payload, now, events);
        } else {
          stream.replayed(sequence == 15 ? EngineStream::end_of_replay : sequence, payload, now, events);
        }
        stream.tick(now += 500ms, events);
      }
      SourceInfo info{.problem = stream.problem()};
      stream.describe(info);
      validate(info);
      apply_everywhere(events, true);
      return stream.totals().undecodable == 0;
    },
    [] {
      Seeds batches = engine_batches();
      for (std::size_t i = 0; i < batches.size(); ++i) batches[i].insert(0, 1, static_cast<char>(i));
      return Seeds{join(batches), join({batches[1], '\x10' + batches[0].substr(1), "\x1f"})};
    });

const Registration zmq_stream(
    "zmq-stream",
    [](std::string_view input) {
      const auto read_in_pieces_of = [&](std::size_t size) {
        ZmtpSession session;
        std::vector<std::string> messages;
        const auto note = [&](const ZmqMessage& message) {
          messages.insert(messages.end(), {std::string(message.topic), std::string(message.payload)});
        };
        const bool accepted = accepts([&] {
          for (std::size_t at = 0; at < input.size(); at += size) session.receive(input.substr(at, size), note);
        });
        return std::pair(accepted, messages);
      };
      const auto whole = read_in_pieces_of(input.size());
      require(whole == read_in_pieces_of(1) && whole == read_in_pieces_of(7), "the split of the bytes does not matter");
      return whole.first && !whole.second.empty();
    },
    [] {
      using namespace std::string_literals;
      const std::string handshake = ZmtpSession().output + "\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB"s;
      const std::string ping = "\x04\x08\x04PING\0\0x"s;
      const std::string head = "\x01\x02kv\x01\x08\0\0\0\0\0\0\0\x07"s;
      return Seeds{handshake + head + "\0\x02hi"s + ping + head + "\x02\0\0\0\0\0\0\x01\0"s + std::string(256, 'x')};
    });

// The input lacks the checksum, which no mutation would get past.
const Registration checkpoint(
    "engine-checkpoint",
    [](std::string_view input) {
      std::string bytes(input);
      wire::put(bytes, hash_bytes(input));
      EngineStream stream({}, true);
      EventBatch events;
      if (!accepts([&] { stream.restore(bytes, CheckpointOrigin::sibling, Time(), events); })) return false;
      stream.live(2, engine_batches()[1], Time(), events);
      SourceInfo info;
      stream.describe(info);
      validate(info);
      apply_everywhere(events, true);
      return true;
    },
    [] {
      EngineStream stream({}, true);
      EventBatch events;
      for (const int sequence : {0, 1}) stream.live(sequence, engine_batches()[sequence], Time(), events);
      const std::string bytes = stream.begin_checkpoint([&](EventSink& sink) { events.play(sink); })();
      return Seeds{bytes.substr(0, bytes.size() - sizeof(std::uint64_t))};
    });

const Registration dynamo(
    "dynamo-events",
    [](std::string_view input) {
      RouterEventDecoder decoder;
      DynamoStream stream;
      EventBatch events;
      const bool accepted =
          accepts([&] { decoder.read_message(input, [&](const RouterEvent& event) { stream.apply(event, events); }); });
      apply_everywhere(events, false);
      return accepted;
    },
    [] {
      const json events = json::parse(R"([
        {"worker_id": 7, "storage_tier": "host_pinned", "residency_domain": "worker", "event": {"event_id": 0, "dp_rank": 1,
         "data": {"stored": {"parent_hash": null, "blocks": [{"block_hash": 1, "tokens_hash": 14643705804678351452}]}}}},
        {"worker_id": "w", "event": {"event_id": 1, "data": {"removed": {"block_hashes": [1]}}}},
        {"worker_id": 7, "event": {"event_id": 3, "data": "cleared"}}])");
      const json envelope{{"publisher_id", 7}, {"sequence", 0}, {"payload", json::binary(json::to_msgpack(events))}};
      return Seeds{events.dump(), events[0].dump(), msgpack(envelope)};
    });

const Registration polled_events(
    "polled-events",
    [](std::string_view input) {
      EngineStream stream({.kind = EngineKind::trtllm});
      EventBatch events;
      const bool accepted = accepts([&] {
        PolledEvents().read(std::string(input), 0, [&](std::uint32_t, std::uint64_t id, std::string_view batch) {
          stream.live(id, batch, Time{}, events);
        });
      });
      apply_everywhere(events, false);
      return accepted;
    },
    [] {
      return Seeds{R"([
        {"event_id": 0, "window_size": 64, "data": {"type": "created", "num_blocks_per_cache_level": [4, 2]}},
        {"event_id": 1, "attention_dp_rank": 0, "data": {"type": "stored", "lora_name": "a", "blocks": [
          {"block_hash": 1, "cache_salt": "s", "tokens": [{"token_id": 1, "token_extra_id": 2}, {"token_id": 3}]},
          {"block_hash": "b", "cache_level": 1, "tokens": [{"token_id": 4}], "mm_keys": [{"hash": "ab"}]}]}},
        {"event_id": 2, "data": {"type": "updated", "block_hash": 1, "cache_level": {"old_value": 0, "new_value": 1}}},
        {"event_id": 3, "data": {"type": "removed", "block_hashes": [1, -2]}}])"};
    });

}  // namespace
}  // namespace kvatlas::fuzz
