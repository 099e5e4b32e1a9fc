#include "node.hpp"

#include <fmt/core.h>

#include "base/random.hpp"

namespace kvatlas::blockmgr::peer {
namespace {

Self make_self(const PeerOptions& options, const Blocks& blocks) {
  Self self{FleetKey(options.key), options.tls, random_word(), blocks};
  if (options.nixl_library.empty()) return self;
  if (options.tls) throw std::invalid_argument("NIXL does not encrypt, so peers cannot have both it and TLS");
  self.nixl = std::make_unique<Nixl>(options.nixl_library, self.epoch, blocks);
  return self;
}

HostPort address_of(const PeerOptions& options, std::uint32_t rank) {
  HostPort address = HostPort::parse(options.listen);
  if (address.port == 0) return address;
  if (address.port + rank > UINT16_MAX) {
    throw std::invalid_argument(fmt::format("{} leaves no port for rank {}", options.listen, rank));
  }
  address.port = static_cast<std::uint16_t>(address.port + rank);
  return address;
}

}  // namespace

Node::Node(const PeerOptions& options, std::uint32_t rank, const Blocks& blocks)
    : self_(make_self(options, blocks)), server_(self_, address_of(options, rank)), client_(self_, rank) {}

PeerInfo Node::info() const {
  return {self_.key.sign({server_.address(), self_.epoch}),
          self_.key.tag("family", fmt::format("{} {}", protocol_version, self_.blocks.identity)),
          self_.blocks.host != nullptr};
}

}  // namespace kvatlas::blockmgr::peer
