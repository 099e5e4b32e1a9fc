#include "block_bytes.hpp"

#include <fmt/core.h>
#include <kvatlas/blockmgr/worker.hpp>

#include <array>
#include <cstring>

#include "base/address.hpp"

namespace kvatlas::mock {
namespace {

constexpr gpu::BlockShape shape{.layers = 2, .outer = 2, .tokens = 1, .inner = 32, .element_bytes = 2};
constexpr std::size_t block_bytes =
    std::size_t{shape.layers} * shape.outer * shape.tokens * shape.inner * shape.element_bytes;

using Content = std::array<std::uint64_t, block_bytes / sizeof(std::uint64_t)>;

Content content_of(SequenceHash hash) {
  Content content;
  auto state = static_cast<std::uint64_t>(hash);
  for (std::uint64_t& word : content) word = state = state * 6364136223846793005 + 1442695040888963407;
  // The mark lets a block be found in a file or a memory dump.
  std::memcpy(content.data(), "mock-kv:", sizeof(std::uint64_t));
  return content;
}

/// The layout is contiguous, so a block starts with its first region.
std::byte* start_of(const gpu::Storage& memory, BlockId block) {
  return memory.region(static_cast<std::uint32_t>(block), 0).data();
}

}  // namespace

BlockBytes::BlockBytes(const Options& options, std::uint32_t dp_rank) {
  const auto blocks = [&](std::uint64_t tokens) { return static_cast<std::uint32_t>(tokens / options.block_size); };
  device_ = gpu::Storage::allocate(gpu::Memory::ordinary, gpu::Layout::contiguous(blocks(options.cache_tokens), shape));
  TierOptions tiers{.host = {blocks(options.host_cache_tokens)},
                    .disk = {blocks(options.disk_cache_tokens)},
                    .disk_dir = options.disk_dir,
                    .model = options.model,
                    .format = fmt::format("mock engine, {} tokens a block", options.block_size)};
  if (options.dp_ranks > 1 && !tiers.disk_dir.empty()) tiers.disk_dir += fmt::format("/dp-rank-{}", dp_rank);
  if (!options.peer_listen.empty()) {
    HostPort address = HostPort::parse(options.peer_listen);
    if (address.port != 0) address.port = static_cast<std::uint16_t>(address.port + dp_rank);
    tiers.peers = TierOptions::from_environment().peers;
    tiers.peers.listen = address.text();
  }
  tiers_ = std::make_shared<TierWorker>(TierWorkerOptions{device_, tiers});
}

void BlockBytes::compute(BlockId block, SequenceHash hash) {
  std::memcpy(start_of(*device_, block), content_of(hash).data(), block_bytes);
}

bool BlockBytes::holds(BlockId block, SequenceHash hash) const {
  return std::memcmp(start_of(*device_, block), content_of(hash).data(), block_bytes) == 0;
}

}  // namespace kvatlas::mock
