#include "gpu/host_memory.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <system_error>

#include "alignment.hpp"
#include "base/executor.hpp"
#include "gpu/driver.hpp"

namespace kvatlas::gpu {
namespace {

std::size_t page_bytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

/// The kernel grants more than this, and then kills the process that uses it.
std::size_t memory_limit_bytes() {
  std::size_t limit = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * page_bytes();
  for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (std::size_t container = 0; std::ifstream(path) >> container) limit = std::min(limit, container);
  }
  return limit;
}

/// Page faults are most of the time that pinning takes, and the driver would take them on one thread.
void touch_pages(std::byte* memory, std::size_t bytes) {
  constexpr std::size_t max_threads = 8, min_share_bytes = std::size_t{64} << 20;
  const std::size_t share = round_up(std::max(bytes / max_threads, min_share_bytes), huge_page_bytes);
  run_in_parallel("kvatlas-pages", (bytes + share - 1) / share, max_threads,
                  [=, step = page_bytes()](std::size_t part) {
                    const std::size_t end = std::min((part + 1) * share, bytes);
                    for (std::size_t at = part * share; at < end; at += step) memory[at] = std::byte{0};
                  });
}

}  // namespace

std::shared_ptr<std::byte> allocate_ordinary(std::size_t bytes) {
  if (const std::size_t limit = memory_limit_bytes(); bytes > limit) {
    throw std::runtime_error(fmt::format("cannot allocate {:.1f} GB of host memory: this process can have {:.1f} GB",
                                         static_cast<double>(bytes) / 1e9, static_cast<double>(limit) / 1e9));
  }
  const std::size_t mapped_bytes = bytes + max_alignment;
  void* mapping = mmap(nullptr, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    throw std::system_error(errno, std::generic_category(), fmt::format("cannot allocate {} bytes", bytes));
  }
  if (bytes >= huge_page_bytes) madvise(mapping, mapped_bytes, MADV_HUGEPAGE);  // only a hint
  return {round_up(static_cast<std::byte*>(mapping), max_alignment),
          [mapping, mapped_bytes](std::byte*) { munmap(mapping, mapped_bytes); }};
}

std::shared_ptr<std::byte> allocate_pinned(std::size_t bytes, int device) {
  bytes = round_up(bytes, page_bytes());
  auto memory = allocate_ordinary(bytes);
  // After a fork, copy-on-write would leave the GPU with the child's pages.
  madvise(memory.get(), bytes, MADV_DONTFORK);
  touch_pages(memory.get(), bytes);
  return driver()->pin(std::move(memory), bytes, device);
}

}  // namespace kvatlas::gpu
