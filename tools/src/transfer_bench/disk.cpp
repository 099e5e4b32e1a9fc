#include <fmt/core.h>
#include <unistd.h>

#include <map>
#include <system_error>

#include "base/executor.hpp"
#include "gpu/back_ends.hpp"
#include "rig.hpp"

namespace kvatlas::transfer_bench {
namespace {

using gpu::Memory;

constexpr std::uint32_t max_rounds = 5;

/// A file without a name, so that nothing is left behind however the program ends.
StoragePtr open_scratch_file(const std::string& folder, const gpu::Layout& layout) {
  std::string path = folder + "/kvatlas-bench-XXXXXX";
  const int descriptor = mkstemp(path.data());
  if (descriptor < 0) {
    throw std::system_error(errno, std::generic_category(), "cannot create a file in " + folder + " (--disk-dir)");
  }
  close(descriptor);
  const std::unique_ptr<const char, int (*)(const char*)> name(path.c_str(), unlink);
  return gpu::Storage::open_file(path, layout, {.reserve = true});
}

/// One pread for each block, straight into the host tier.
void read_raw(gpu::Storage& file, const gpu::Storage& host, const Moves& moves, std::uint32_t threads) {
  run_in_parallel("read", moves.size(), threads, [&](std::size_t i) {
    static_cast<gpu::BlockStore&>(file).read(moves[i].from, host.region(moves[i].to, 0).data());
  });
}

}  // namespace

Disk measure_disk(Rig& rig, const gpu::BlockShape& shape) {
  const std::uint32_t blocks = rig.options.quick ? 64 : 512;
  const auto layout = gpu::Layout::per_layer(blocks, shape, gpu::LayerOrder::outer_first);
  const StoragePtr file = open_scratch_file(rig.options.disk_dir, layout);
  const StoragePtr source = rig.allocate(Memory::device, layout), target = rig.allocate(Memory::device, layout);
  const StoragePtr host = rig.allocate(Memory::pinned, layout.packed(blocks));
  const auto bytes = static_cast<double>(blocks * layout.block_bytes());
  fmt::print(stderr, "the disk under {}\n", rig.options.disk_dir);

  // Blocks keep their numbers on disk, so that a read can be compared with the source.
  Moves writes;
  for (std::uint32_t block = 0; block < blocks; ++block) writes.push_back({block, block});
  const auto round_trip = gpu::pieces_between(*source, *target);

  std::vector<double> written, loaded;
  std::map<std::uint32_t, std::vector<double>> raw;
  for (std::uint32_t round = 0; round < std::min(max_rounds, rig.options.rounds); ++round) {
    rig.scramble(round_trip, writes);
    std::vector<std::uint64_t> checksums;
    written.push_back(bytes / seconds_of([&] { checksums = rig.transfer({source, file, writes}).checksums; }));

    const Moves reads = rig.random_moves(*file, *target, blocks);
    gpu::Transfer load{file, target, reads};
    for (const gpu::BlockMove move : reads) load.checksums.push_back(checksums[move.from]);
    read_raw(*file, *host, reads, 8);  // the first read after a write is slower, whoever makes it
    loaded.push_back(bytes / seconds_of([&] { rig.transfer(load); }));
    rig.verify(round_trip, reads, "way of the disk");
    for (const std::uint32_t threads : {2, 8, 32}) {
      raw[threads].push_back(bytes / seconds_of([&] { read_raw(*file, *host, reads, threads); }));
    }
  }

  Disk disk{file->direct_io(), 0, 0, median(loaded), median(written)};
  for (const auto& [threads, rates] : raw) {
    if (median(rates) <= disk.raw_read_bytes_per_s) continue;
    disk.raw_read_bytes_per_s = median(rates);
    disk.raw_read_threads = threads;
  }
  return disk;
}

}  // namespace kvatlas::transfer_bench
