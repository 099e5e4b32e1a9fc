// Both ends of the peer protocol, each reading whatever the other may have sent.
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "blockmgr/src/peer/exchange.hpp"
#include "blockmgr/src/peer/handshake.hpp"
#include "events/src/wire_bytes.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace kvatlas::fuzz {
namespace {

using namespace blockmgr;
using namespace blockmgr::peer;

constexpr std::uint64_t identity = 1;
constexpr std::uint64_t epoch = 2;
const Seal seal{{3, 4}};
const std::array wanted{BlockCopy{.to = BlockId{1}, .key = {.local = LocalHash{5}}},
                        BlockCopy{.to = BlockId{0}, .key = {SequenceHash{5}, LocalHash{6}}}};

/// A connection whose other end has sent `input` and then stopped sending.
class Wire {
 public:
  explicit Wire(std::string_view input) {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "there are sockets");
    stream.emplace(ends[0]);
    other_ = ends[1];
    send(other_, input.data(), input.size(), 0);
    shutdown(other_, SHUT_WR);
  }
  ~Wire() { close(other_); }

  Connection connection() { return {*stream, blocks, nullptr, nixl_peer_}; }
  std::string output() const {
    std::string bytes(4096, '\0');
    bytes.resize(static_cast<std::size_t>(std::max<ssize_t>(recv(other_, bytes.data(), bytes.size(), 0), 0)));
    return bytes;
  }

  std::optional<Stream> stream;
  const gpu::Layout layout = gpu::Layout::contiguous(3, {.tokens = 1, .inner = 4});
  const Blocks blocks{identity, layout, gpu::Storage::allocate(gpu::Memory::ordinary, layout)};

 private:
  int other_ = -1;
  std::string nixl_peer_;
};

void serve(Wire& wire) {
  Request request;
  wire.stream->receive_all(request);
  answer(wire.connection(), request, epoch, [](std::span<const SequenceHash> hashes) {
    Loan loan;
    for (std::size_t i = 0; i < std::min(hashes.size(), wanted.size()); ++i) {
      loan.blocks.push_back({Tier::host, wanted.at(i).to, wanted.at(i).key, seal});
    }
    return loan;
  });
}

std::string good_request() {
  std::string bytes;
  wire::put(bytes, Request{identity, epoch, 0, 2});
  for (const BlockCopy& block : wanted) wire::put(bytes, sequence_hash(block.key.parent, block.key.local));
  return bytes;
}

const Registration source(
    "peer-source",
    [](std::string_view input) {
      Wire stranger(input);
      const auto greet = [&] { shake_hands(*stranger.stream, Side::server, FleetKey(std::string(32, 'k')), false); };
      require(!accepts<Error>(greet), "nobody gets in without the key");
      Wire wire(input);
      return accepts<Error>([&] { serve(wire); });
    },
    [] { return Seeds{good_request()}; });

const Registration fetcher(
    "peer-fetcher",
    [](std::string_view input) {
      Wire wire(input);
      std::vector<Seal> seals;
      const bool accepted = accepts<Error>([&] { ask(wire.connection(), epoch, wanted, Time::max(), seals); });
      require(seals.size() <= wanted.size(), "no more blocks arrive than were asked for");
      const auto other = bytes_of(*wire.blocks.host, 2);
      require(std::ranges::count(other, std::byte{}) == std::ssize(other), "no other block is written");
      return accepted;
    },
    [] {
      Wire wire(good_request());
      serve(wire);
      return Seeds{wire.output()};
    });

}  // namespace
}  // namespace kvatlas::fuzz
