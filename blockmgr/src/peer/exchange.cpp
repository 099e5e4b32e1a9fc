#include "exchange.hpp"

#include <algorithm>

namespace kvatlas::blockmgr::peer {
namespace {

/// A piece is summed and then copied, so it should fit in the processor's cache.
constexpr std::size_t socket_piece_bytes = std::size_t{256} << 10;
/// A disk or a GPU needs larger reads to reach its speed.
constexpr std::size_t staged_piece_bytes = std::size_t{8} << 20;

SequenceHash hash_of(const BlockKey& key) { return sequence_hash(key.parent, key.local); }

/// Sends the blocks of one loan.
class Sender {
 public:
  Sender(const Connection& connection, bool by_nixl) : connection_(connection), by_nixl_(by_nixl) {}

  /// False if a block could not be read.
  bool send(std::span<const LentBlock> blocks) {
    const Blocks& own = connection_.blocks;
    while (!blocks.empty()) {
      const Tier tier = blocks.front().tier;
      const bool in_host = tier == Tier::host;
      const std::size_t most = own.count_in(!in_host   ? staged_piece_bytes
                                            : by_nixl_ ? Nixl::landing_bytes
                                                       : socket_piece_bytes);
      std::size_t count = 1;
      while (count < std::min(most, blocks.size()) && blocks[count].tier == tier) ++count;

      const std::size_t ready = in_host ? count : own.stage(blocks.first(count), staging(most));
      if (ready > 0) send_piece(blocks.first(ready), in_host);
      if (ready < count) return false;
      blocks = blocks.subspan(count);
    }
    return true;
  }

 private:
  const std::shared_ptr<gpu::Storage>& staging(std::size_t blocks) {
    const auto count = static_cast<std::uint32_t>(std::min(blocks, max_request_blocks));
    if (!staging_) staging_ = gpu::Storage::allocate(gpu::Memory::ordinary, connection_.blocks.layout.packed(count));
    return staging_;
  }

  void send_piece(std::span<const LentBlock> blocks, bool in_host) {
    const bool by_nixl = by_nixl_ && in_host;
    const bool introduces = by_nixl && connection_.nixl_peer.empty();
    const std::string_view metadata = introduces ? connection_.nixl->metadata() : std::string_view();
    if (introduces) connection_.nixl_peer = "this rank";

    const Piece piece{.flags = by_nixl ? Piece::by_nixl : std::uint8_t{0},
                      .blocks = static_cast<std::uint16_t>(blocks.size()),
                      .metadata_bytes = static_cast<std::uint32_t>(metadata.size())};
    std::vector<Entry> entries(blocks.size());
    std::vector<iovec> parts{Stream::part_of(piece), Stream::part_of(metadata), Stream::part_of(entries)};
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      const LentBlock& block = blocks[i];
      const auto bytes =
          in_host ? bytes_of(*connection_.blocks.host, static_cast<std::size_t>(block.id)) : bytes_of(*staging_, i);
      entries[i] = {block.seal, checksum_of(bytes, hash_of(block.key), block.seal),
                    by_nixl ? reinterpret_cast<std::uintptr_t>(bytes.data()) : 0};
      if (!by_nixl) parts.push_back(Stream::part_of(bytes));
    }
    connection_.stream.set_deadline(Clock::now() + stall_limit);
    connection_.stream.send(parts);
    std::byte read{};
    if (by_nixl) connection_.stream.receive_all(read);
  }

  const Connection& connection_;
  const bool by_nixl_;
  std::shared_ptr<gpu::Storage> staging_;
};

[[noreturn]] void reject(const char* why) { throw Error(FetchOutcome::damaged, why); }

/// Reads what follows a piece's head, into the host blocks of `wanted`, and returns its entries.
std::vector<Entry> receive_piece(const Connection& connection, const Piece& piece, std::span<const BlockCopy> wanted,
                                 Nixl::Landing* landing, Time deadline) {
  const bool by_nixl = (piece.flags & Piece::by_nixl) != 0;
  if (piece.blocks > wanted.size()) reject("it sent more blocks than were asked for");
  if (by_nixl && landing == nullptr) reject("it offered NIXL unasked");
  if (piece.metadata_bytes > (by_nixl ? max_metadata_bytes : 0)) reject("it sent too much metadata");

  const auto target = [&](std::size_t i) {
    return bytes_of(*connection.blocks.host, static_cast<std::size_t>(wanted[i].to));
  };
  std::string metadata(piece.metadata_bytes, '\0');
  std::vector<Entry> entries(piece.blocks);
  std::vector<iovec> parts{Stream::part_of(metadata), Stream::part_of(entries)};
  for (std::size_t i = 0; !by_nixl && i < entries.size(); ++i) parts.push_back(Stream::part_of(target(i)));
  connection.stream.receive(parts);
  if (!by_nixl) return entries;

  if (!metadata.empty()) connection.nixl_peer = connection.nixl->meet(metadata);
  const auto landed = connection.nixl->read(*landing, connection.nixl_peer, entries, deadline);
  connection.stream.send_all(std::byte{1});
  const std::size_t size = connection.blocks.layout.block_bytes();
  for (std::size_t i = 0; i < entries.size(); ++i) std::ranges::copy(landed.subspan(i * size, size), target(i).begin());
  return entries;
}

}  // namespace

void answer(const Connection& connection, const Request& request, std::uint64_t epoch, const Lend& lend) {
  if (request.blocks > max_request_blocks) reject("it asked for too many blocks");
  std::vector<SequenceHash> hashes(request.blocks);
  connection.stream.receive_all(hashes);

  Piece end;
  if (request.epoch != epoch) {
    end.outcome = FetchOutcome::wrong_epoch;
  } else if (request.identity != connection.blocks.identity) {
    end.outcome = FetchOutcome::wrong_identity;
  } else {
    const Loan loan = lend(hashes);
    // NIXL would take the blocks past the encryption.
    const bool by_nixl = (request.flags & Request::reads_by_nixl) != 0 && connection.nixl != nullptr &&
                         !connection.stream.is_encrypted();
    if (!Sender(connection, by_nixl).send(loan.blocks) || loan.blocks.size() < hashes.size()) {
      end.outcome = loan.busy ? FetchOutcome::busy : FetchOutcome::missing;
    }
  }
  connection.stream.set_deadline(Clock::now() + stall_limit);
  connection.stream.send_all(end);
}

FetchOutcome ask(const Connection& connection, std::uint64_t epoch, std::span<const BlockCopy> wanted, Time deadline,
                 std::vector<Seal>& seals) {
  const auto landing = connection.nixl != nullptr ? connection.nixl->take_landing() : nullptr;
  std::vector<SequenceHash> hashes;
  for (const BlockCopy& block : wanted) hashes.push_back(hash_of(block.key));
  const Request request{connection.blocks.identity, epoch, landing ? Request::reads_by_nixl : 0,
                        static_cast<std::uint32_t>(hashes.size())};
  connection.stream.set_deadline(std::min(deadline, Clock::now() + stall_limit));
  connection.stream.send_all(request, hashes);

  while (true) {
    const Time limit = std::min(deadline, Clock::now() + stall_limit);
    connection.stream.set_deadline(limit);
    Piece piece;
    connection.stream.receive_all(piece);
    if (piece.blocks == 0) {
      const bool adds_up = (piece.outcome == FetchOutcome::complete) == wanted.empty();
      if (!adds_up || piece.outcome > FetchOutcome::wrong_version) reject("its reply has a wrong end");
      return piece.outcome;
    }
    for (const Entry& entry : receive_piece(connection, piece, wanted, landing.get(), limit)) {
      const BlockCopy& block = wanted.front();
      const auto bytes = bytes_of(*connection.blocks.host, static_cast<std::size_t>(block.to));
      if (!entry.seal || entry.checksum != checksum_of(bytes, hash_of(block.key), entry.seal)) {
        reject("a block's checksum differs");
      }
      seals.push_back(entry.seal);
      wanted = wanted.subspan(1);
    }
  }
}

}  // namespace kvatlas::blockmgr::peer
