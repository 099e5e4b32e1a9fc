#include "events/wire.hpp"

#include <fmt/core.h>
#include <kvatlas/events/resume_point.hpp>

#include "base/decode_error.hpp"
#include "events/announcer.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/files.hpp"

namespace kvatlas::test {
namespace {

const SourceKey key{.model = "m", .worker = "7", .dp_rank = 1};
const SourceInfo info{.block_size = 4, .url = "http://w", .capacity_blocks = {100, 200, 0}, .running_requests = 2};
constexpr wire::Epoch epoch{0x0102030405060708};
const std::array<StoredBlock, 3> chain{
    {{BlockName{0xa1}, LocalHash{0xa2}}, {BlockName{0xb1}, LocalHash{0xb2}}, {BlockName{0xc1}, LocalHash{0xc2}}}};

/// One message of each kind, with one event of each kind.
std::vector<std::string> conversation() {
  std::vector<std::string> messages;
  Announcer announcer(key, info, epoch, false, [&](std::string message) { messages.push_back(std::move(message)); });
  EventBatch events;
  events.cleared();
  events.stored(Tier::device, std::nullopt, std::span(chain).first(2));
  events.stored(Tier::disk, chain[1].name, std::span(chain).last(1));
  events.stored_by_name(Tier::host, {&chain[0].name, 1});
  events.removed(Tier::device, {&chain[1].name, 1});
  announcer.apply(events);
  announcer.heartbeat();
  messages.push_back(wire::encode(wire::SnapshotRequest{epoch, {.attempt = 9}, 1}));
  messages.push_back(announcer.answer(messages.back(), Time()).value());
  announcer.goodbye();
  return messages;
}

wire::Proof proof_of(const EventBatch& events) {
  EventBatch changes;
  Mirror mirror(changes, false);
  events.play(mirror);
  return {mirror.digest(), mirror.held_blocks()[0] + mirror.held_blocks()[1] + mirror.held_blocks()[2]};
}

std::string as_hex(const std::vector<std::string>& messages) {
  std::string lines;
  for (const std::string& message : messages) {
    for (const char byte : message) lines += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    lines += '\n';
  }
  return lines;
}

TEST_CASE("wire: version 1 has these bytes for good") {
  CHECK(as_hex(conversation()) == read_file(source_path("tests/events/golden/wire-v1.hex")));
}

TEST_CASE("wire: reports of prompts have these bytes for good, and reach a publisher that asks for them") {
  const std::vector<PromptReport> reports{
      PromptSent{9, 4, 11, 1, HashSeed{5}, {LocalHash{0xa2}, LocalHash{0xb2}}, {LocalHash{0xb3}}},
      PromptEnded{9, true, 4}};
  std::vector<std::string> messages;
  std::vector<PromptReport> received;
  Announcer announcer(key, info, epoch, false, [&](std::string message) { messages.push_back(std::move(message)); });
  announcer.listen_for_prompts([&](PromptReport report) { received.push_back(std::move(report)); });
  for (const PromptReport& report : reports) {
    messages.push_back(wire::encode_report(report));
    CHECK_FALSE(announcer.answer(messages.back(), Time()));
  }
  CHECK(received == reports);
  CHECK(as_hex(messages) == read_file(source_path("tests/events/golden/wire-v1-prompts.hex")));
  CHECK_THROWS_AS(wire::decode_report(wire::encode_report(PromptSent{.block_size = 0})), DecodeError);
}

TEST_CASE("wire: peers and fetches have these bytes for good, and older routers pass over them") {
  SourceInfo with_peers = info;
  with_peers.peer = {"10.0.0.1:7000/1/2", 0xf1, true};
  const wire::NumberedOrder order{9, {{LocalHash{0xa2}, LocalHash{0xb2}}, {"one", "two"}, std::chrono::seconds(1)}};
  const FetchResult result{FetchOutcome::late, 2, std::chrono::microseconds(300)};
  std::vector messages{wire::encode(order), wire::encode(wire::FetchReply{9}),
                       wire::encode(wire::FetchReply{9, result})};
  Announcer(key, with_peers, epoch, false, [&](std::string message) {
    messages.push_back(std::move(message));
  }).heartbeat();
  CHECK(as_hex(messages) == read_file(source_path("tests/events/golden/wire-v1-peers.hex")));

  CHECK(wire::decode_order(messages[0]).value().order == order.order);
  CHECK(!wire::decode_fetch_reply(messages[1]).value().result);
  CHECK(wire::decode_fetch_reply(messages[2]).value().result == result);
  wire::Message heartbeat;
  CHECK(!wire::decode(messages[2], heartbeat));
  REQUIRE(wire::decode(messages[3], heartbeat));
  CHECK(heartbeat.info == with_peers);
  REQUIRE(wire::decode(conversation()[1], heartbeat));
  CHECK(heartbeat.info == info);
}

TEST_CASE("wire: rates and resume points have these bytes for good, and only add to what older routers read") {
  SourceInfo hybrid = info;
  hybrid.rates = {.prefill_tokens_per_s = 8000, .host_tokens_per_s = 80000};
  hybrid.needs_resume_points = {true, false, true};
  std::vector<std::string> messages;
  Announcer announcer(key, hybrid, epoch, false, [&](std::string message) { messages.push_back(std::move(message)); });
  EventBatch events;
  events.stored(Tier::device, std::nullopt, std::array{chain[0], resume_point_after(chain[0].name)});
  announcer.apply(events);
  announcer.heartbeat();
  CHECK(as_hex(messages) == read_file(source_path("tests/events/golden/wire-v1-hybrid.hex")));

  wire::Message heartbeat;
  REQUIRE(wire::decode(messages[1], heartbeat));
  CHECK(heartbeat.info == hybrid);
  // A feed decodes every message into one object, so nothing may be left over from a newer publisher's.
  REQUIRE(wire::decode(conversation()[1], heartbeat));
  CHECK(heartbeat.info == info);

  hybrid.rates.disk_tokens_per_s = 1;
  announcer.set_info(hybrid);
  CHECK(messages.size() == 2);  // new rates wait for the next heartbeat
  heartbeat.info.rates.host_tokens_per_s = -1;
  CHECK_THROWS_WITH(wire::decode(wire::encode(heartbeat), heartbeat), contains("the host rate is -1"));
}

TEST_CASE("wire: a batch and a snapshot decode to the state that their proof names") {
  const auto messages = conversation();
  for (const std::size_t index : {0, 3}) {
    wire::Message message;
    REQUIRE(wire::decode(messages[index], message));
    CHECK(message.source == key);
    CHECK(message.epoch == epoch);
    CHECK(message.sequence == 1);
    EventBatch events;
    wire::unpack_events(message.events, events);
    CHECK(message.proof->blocks == 3);
    CHECK(proof_of(events) == message.proof);
  }
  wire::Message heartbeat;
  REQUIRE(wire::decode(messages[1], heartbeat));
  CHECK(heartbeat.info == info);
}

TEST_CASE("wire: events are cut to any size without changing what they say") {
  EventBatch events;
  std::vector<StoredBlock> blocks;
  std::vector<BlockName> names;
  for (std::uint64_t at = 0; at < 100; ++at) blocks.push_back({names.emplace_back(BlockName{at}), LocalHash{at}});
  events.stored(Tier::device, std::nullopt, blocks);
  events.stored_by_name(Tier::disk, names);
  events.removed(Tier::device, std::span(names).last(30));
  for (std::size_t size = 30; size < 200; ++size) {
    EventBatch joined;
    std::size_t largest = 0;
    for (const std::string& piece : wire::pack_events(events, size)) {
      largest = std::max(largest, piece.size());
      wire::unpack_events(piece, joined);
    }
    REQUIRE(largest <= size);
    REQUIRE(proof_of(joined) == proof_of(events));
  }
}

TEST_CASE("wire: a cut, foreign or newer message is refused with the reason") {
  const std::string heartbeat = conversation()[1];
  wire::Message message;
  for (std::size_t size = 0; size < heartbeat.size(); ++size) {
    REQUIRE_THROWS_AS(wire::decode(std::string_view(heartbeat).substr(0, size), message), DecodeError);
  }
  CHECK_THROWS_WITH(wire::decode("{\"worker_id\": 7}", message), contains("not a kvatlas message"));
  CHECK_THROWS_WITH(wire::decode("KVA\x02\x01", message), contains("wire version 2"));
  CHECK_FALSE(wire::decode("KVA\x01\x63", message));
  EventBatch events;
  CHECK_THROWS_WITH(wire::unpack_events({"\x01\x00\xff\xff\xff\xff", 6}, events), contains("cut short"));
}

TEST_CASE("wire: users' text stays inside one token of a subject") {
  CHECK(wire::events_subject("a b", {.model = "org/x-1.5", .worker = "*.>\r\n"}) ==
        "kvatlas.a%20b.events.org%2Fx-1%2E5.%2A%2E%3E%0D%0A.0");
  CHECK(wire::subject_token(std::string(512, '.')).size() == 17);
}

}  // namespace
}  // namespace kvatlas::test
