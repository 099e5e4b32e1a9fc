#include "messages.hpp"

#include "base/decode_error.hpp"

#define MSGPACK_NO_BOOST
#include <fmt/core.h>

#include <msgpack.hpp>

namespace kvatlas::blockmgr {
namespace {

/// Blocks travel as one flat array of numbers: two block ids, whether there is a parent, the parent, the local hash,
/// and the seal's two words. A lent block has its tier in place of the second id.
using Words = std::vector<std::uint64_t>;
constexpr std::size_t words_per_block = 7;

void add_block(Words& words, const BlockCopy& block) {
  words.insert(words.end(),
               {static_cast<std::uint64_t>(block.from), static_cast<std::uint64_t>(block.to),
                block.key.parent ? 1U : 0U, static_cast<std::uint64_t>(block.key.parent.value_or(SequenceHash{})),
                static_cast<std::uint64_t>(block.key.local), block.seal.words[0], block.seal.words[1]});
}

std::vector<BlockCopy> blocks_of(const Words& words) {
  if (words.size() % words_per_block != 0) throw DecodeError("a list of blocks is cut short");
  std::vector<BlockCopy> blocks;
  blocks.reserve(words.size() / words_per_block);
  for (auto at = words.begin(); at != words.end(); at += words_per_block) {
    const auto parent = at[2] != 0 ? std::optional(SequenceHash{at[3]}) : std::nullopt;
    blocks.push_back(
        {static_cast<BlockId>(at[0]), static_cast<BlockId>(at[1]), {parent, LocalHash{at[4]}}, {{at[5], at[6]}}});
  }
  return blocks;
}

template <typename... Fields>
std::string pack(const Fields&... fields) {
  msgpack::sbuffer buffer;
  msgpack::packer packer(buffer);
  packer.pack_array(1 + sizeof...(fields)).pack(group_protocol_version);
  (packer.pack(fields), ...);
  return {buffer.data(), buffer.size()};
}

template <typename... Fields>
void unpack(std::string_view bytes, Fields&... fields) {
  try {
    // A claimed length is believed only as far as the message could fill it.
    const msgpack::unpack_limit limit(bytes.size(), 0, bytes.size(), 0, 0, 3);
    const msgpack::object_handle message = msgpack::unpack(bytes.data(), bytes.size(), nullptr, nullptr, limit);
    if (message->type != msgpack::type::ARRAY || message->via.array.size == 0) throw msgpack::type_error();
    const msgpack::object* next = message->via.array.ptr;
    if (const auto version = next->as<std::uint32_t>(); version != group_protocol_version) {
      throw DecodeError(fmt::format("the peer speaks protocol version {}, not {}: run one release on every rank",
                                    version, group_protocol_version));
    }
    if (message->via.array.size != 1 + sizeof...(fields)) throw msgpack::type_error();
    ((++next)->convert(fields), ...);
  } catch (const msgpack::type_error&) {
    throw DecodeError("a message is not one of a kvatlas leader or worker");
  } catch (const msgpack::unpack_error&) {
    throw DecodeError("a message is not one of a kvatlas leader or worker");
  }
}

}  // namespace

std::string encode(const Command& command) {
  Words words;
  for (const BlockCopy& block : command.order.blocks) add_block(words, block);
  for (const LentBlock& block : command.loan.blocks) {
    add_block(words, {block.id, static_cast<BlockId>(block.tier), block.key, block.seal});
  }
  return pack(static_cast<std::uint8_t>(command.kind), command.id, command.expiry.count(),
              static_cast<std::uint8_t>(command.order.from), static_cast<std::uint8_t>(command.order.to), words,
              command.text, command.order.peer, command.order.timeout.count(), command.loan.busy);
}

Command decode_command(std::string_view bytes) {
  Command command;
  std::uint8_t kind = 0;
  WorkerTime::rep expiry = 0;
  std::uint8_t from = 0;
  std::uint8_t to = 0;
  Words words;
  std::string peer;
  std::chrono::microseconds::rep timeout = 0;
  unpack(bytes, kind, command.id, expiry, from, to, words, command.text, peer, timeout, command.loan.busy);
  if (kind > static_cast<std::uint8_t>(Command::Kind::refusal) || from >= tier_count || to >= tier_count) {
    throw DecodeError("a command is of an unknown kind or names an unknown tier");
  }
  command.kind = Command::Kind{kind};
  command.expiry = WorkerTime(expiry);
  command.order = {Tier{from}, Tier{to}, blocks_of(words), peer, std::chrono::microseconds(timeout)};
  if (command.kind != Command::Kind::loan) return command;
  for (const BlockCopy& block : std::exchange(command.order.blocks, {})) {
    if (static_cast<std::size_t>(block.to) >= tier_count) throw DecodeError("a loan names an unknown tier");
    command.loan.blocks.push_back({static_cast<Tier>(block.to), block.from, block.key, block.seal});
  }
  return command;
}

std::string encode(const Report& report) {
  Words words;
  for (const SavedBlock& block : report.saved) add_block(words, {block.id, {}, block.key, block.seal});
  std::vector<std::array<std::uint64_t, 2>> seals;
  for (const Seal& seal : report.result.seals) seals.push_back(seal.words);
  Words wanted;
  for (const SequenceHash hash : report.wanted) wanted.push_back(static_cast<std::uint64_t>(hash));
  const auto& [device, host, disk] = report.capacity;
  return pack(report.group, report.rank, report.ranks, device, host, disk, report.now.count(), report.oldest_copy,
              report.answers, report.result.failed, report.result.error, report.result.no_room,
              report.result.read_time.count(), words, static_cast<std::uint8_t>(report.result.outcome), seals,
              report.peer.address, report.peer.family, report.peer.fetches, report.loans, wanted);
}

Report decode_report(std::string_view bytes) {
  Report report;
  auto& [device, host, disk] = report.capacity;
  WorkerTime::rep now = 0;
  std::chrono::nanoseconds::rep read_time = 0;
  Words words;
  std::uint8_t outcome = 0;
  std::vector<std::array<std::uint64_t, 2>> seals;
  Words wanted;
  unpack(bytes, report.group, report.rank, report.ranks, device, host, disk, now, report.oldest_copy, report.answers,
         report.result.failed, report.result.error, report.result.no_room, read_time, words, outcome, seals,
         report.peer.address, report.peer.family, report.peer.fetches, report.loans, wanted);
  if (outcome >= fetch_outcome_names.size()) throw DecodeError("a report names an unknown outcome");
  report.result.outcome = FetchOutcome{outcome};
  for (const auto& seal : seals) report.result.seals.push_back({seal});
  for (const std::uint64_t hash : wanted) report.wanted.push_back(SequenceHash{hash});
  report.now = WorkerTime(now);
  report.result.read_time = std::chrono::nanoseconds(read_time);
  for (const BlockCopy& block : blocks_of(words)) report.saved.push_back({block.from, block.key, block.seal});
  return report;
}

}  // namespace kvatlas::blockmgr
