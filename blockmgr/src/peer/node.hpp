// One rank among its peers: it lends its blocks to them, and fetches theirs. Every method is thread-safe.
#pragma once

#include <kvatlas/blockmgr/worker.hpp>

#include "client.hpp"

namespace kvatlas::blockmgr::peer {

class Node final : public PeerPort {
 public:
  /// Throws std::invalid_argument for bad options, and std::runtime_error if the port or NIXL cannot be used.
  Node(const PeerOptions& options, std::uint32_t rank, const Blocks& blocks);

  PeerInfo info() const override;
  void lend_through(Lend lend) override { server_.lend_through(std::move(lend)); }
  void fetch(CopyOrder order, Time deadline, std::function<void(CopyResult)> done) {
    client_.fetch(std::move(order), deadline, std::move(done));
  }

 private:
  const Self self_;
  Server server_;
  Client client_;
};

}  // namespace kvatlas::blockmgr::peer
