// A toy engine that uses the block manager with a host tier. Its KV cache has room for only one prompt, so the second
// prompt evicts the first. When the first is sent again, its blocks are loaded from host memory.
//
// If KVATLAS_NATS and KVATLAS_MODEL are set, it also announces its blocks to the routers, and keeps running until its
// standard input is closed.
#include <kvatlas/blockmgr/block_manager.hpp>
#include <kvatlas/blockmgr/worker.hpp>

#include <algorithm>
#include <iostream>
#include <limits>
#include <numeric>

namespace {

using kvatlas::gpu::Layout;
using kvatlas::gpu::Memory;
using kvatlas::gpu::Storage;

constexpr std::uint32_t block_size = 16, device_blocks = 6;

/// Stands in for a model. As with real keys and values, a block's content depends on all tokens up to its end.
std::byte compute(kvatlas::SequenceHash prefix) { return static_cast<std::byte>(prefix); }

void serve(kvatlas::BlockManager& manager, const Storage& cache, kvatlas::Token first_token) {
  std::vector<kvatlas::Token> prompt(5 * block_size + 1);
  std::iota(prompt.begin(), prompt.end(), first_token);

  kvatlas::Slot slot = manager.open(prompt);
  slot.match();
  const kvatlas::CacheHit hit = slot.wait();
  if (!slot.allocate(prompt.size())) throw std::runtime_error("the cache is full");

  for (std::size_t i = 0; i < slot.hashes().size(); ++i) {
    const std::span<std::byte> block = cache.region(static_cast<std::uint32_t>(slot.block_ids()[i]), 0);
    const std::byte value = compute(slot.hashes()[i]);
    if (i * block_size >= hit.tokens) std::ranges::fill(block, value);
    if (std::ranges::count(block, value) != std::ssize(block)) throw std::runtime_error("a cached block is wrong");
  }
  slot.commit(prompt.size());
  std::cout << "prompt " << first_token << ": " << hit.tokens << " of " << prompt.size() << " tokens cached, "
            << hit.host_blocks << " blocks from host memory" << std::endl;
}

}  // namespace

int main() try {
  // A real engine asks for Memory::device, or lends its own tensors with Storage::borrow.
  const auto cache =
      Storage::allocate(Memory::ordinary, Layout::contiguous(device_blocks, {.tokens = block_size, .inner = 128}));
  const auto tiers = std::make_shared<kvatlas::TierWorker>(
      kvatlas::TierWorkerOptions{.device = cache, .tiers = {.host = {.blocks = 64}}});
  kvatlas::BlockManager manager({.block_size = block_size, .device_blocks = device_blocks, .storage = tiers});

  for (const kvatlas::Token first_token : {0, 1000, 0}) {
    serve(manager, *cache, first_token);
    manager.drain(std::chrono::seconds(30));
  }
  if (manager.publisher()) std::cin.ignore(std::numeric_limits<std::streamsize>::max());
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
