// A storage beside a plain model of every byte that it should hold, padding included.
#pragma once

#include <kvatlas/gpu/transfer.hpp>

#include "probe/probe.hpp"
#include "tests/support/files.hpp"

namespace kvatlas::gpu::test {

/// Shared by all tests. It uses the GPU if there is one.
Probe& probe();

class Pool {
 public:
  /// Holds random bytes. Memory is lent to the storage, and starts `misalignment` bytes past a page boundary.
  Pool(Memory memory, const Layout& layout, std::size_t misalignment = 0);

  const std::shared_ptr<Storage>& storage() const { return storage_; }
  std::string path() const { return folder_ / "blocks"; }

  /// Applies a transfer to the model.
  void expect(const Pool& from, const std::vector<BlockMove>& moves, std::optional<LayerRange> layers = {});
  /// Whether every byte equals the model's.
  bool as_expected() const;

 private:
  std::size_t position(const Region& region, std::uint32_t block) const;

  kvatlas::test::TempDir folder_;
  std::shared_ptr<Storage> arena_;
  std::shared_ptr<Storage> storage_;
  std::vector<std::size_t> buffer_starts_;
  std::string model_;
};

/// Runs the transfer to its end, and applies the blocks that arrived to the target's model.
TransferResult move(TransferEngine& engine, const Pool& from, Pool& to, const std::vector<BlockMove>& moves,
                    std::optional<LayerRange> layers = {}, std::vector<std::uint64_t> checksums = {});

/// Block i to block i.
std::vector<BlockMove> first_blocks(std::uint32_t count);

}  // namespace kvatlas::gpu::test
