#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "device_path.hpp"
#include "host_path.hpp"

namespace kvatlas::gpu {
namespace {

constexpr std::uint32_t max_threads = 256;

template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> reason, Args&&... args) {
  throw std::invalid_argument("transfer: " + fmt::format(reason, std::forward<Args>(args)...));
}

void check_layers(const Layout& from, const Layout& to, const std::optional<LayerRange>& range) {
  if (from.layers() != to.layers()) refuse("the source has {} layers, but the target {}", from.layers(), to.layers());
  if (from.layer_offsets() != to.layer_offsets()) {
    const auto [source, target] = std::ranges::mismatch(from.layer_offsets(), to.layer_offsets());
    refuse("layer {} has {} bytes in the source, but {} in the target", source - from.layer_offsets().begin() - 1,
           source[0] - source[-1], target[0] - target[-1]);
  }
  if (range && (range->count == 0 || std::uint64_t{range->first} + range->count > from.layers())) {
    refuse("{} layers from layer {} are not a range of the {} layers", range->count, range->first, from.layers());
  }
}

void check_blocks(const Transfer& transfer) {
  const std::uint32_t source_blocks = transfer.from->layout().blocks();
  std::vector<std::uint32_t> written;
  written.reserve(transfer.blocks.size());
  for (const BlockMove move : transfer.blocks) {
    if (move.from >= source_blocks) refuse("the source has no block {}, only {} blocks", move.from, source_blocks);
    if (!transfer.to) continue;
    const std::uint32_t target_blocks = transfer.to->layout().blocks();
    if (move.to >= target_blocks) refuse("the target has no block {}, only {} blocks", move.to, target_blocks);
    written.push_back(move.to);
  }
  std::ranges::sort(written);
  if (const auto twice = std::ranges::adjacent_find(written); twice != written.end()) {
    refuse("block {} would be written twice", *twice);
  }
  if (transfer.from != transfer.to) return;
  for (const BlockMove move : transfer.blocks) {
    if (std::ranges::binary_search(written, move.from)) refuse("block {} would be both read and written", move.from);
  }
}

void check(const Transfer& transfer) {
  if (!transfer.from || (!transfer.to && transfer.from->memory() != Memory::disk)) {
    refuse("it needs a source and a target");
  }
  check_layers(transfer.from->layout(), (transfer.to ? transfer.to : transfer.from)->layout(), transfer.layers);
  check_blocks(transfer);
  if (transfer.checksums.empty()) return;
  if (transfer.from->memory() != Memory::disk) refuse("checksums are checked only when the source is on disk");
  if (transfer.checksums.size() != transfer.blocks.size()) {
    refuse("there are {} checksums for {} blocks", transfer.checksums.size(), transfer.blocks.size());
  }
}

}  // namespace

class TransferEngine::Impl {
 public:
  explicit Impl(const TransferOptions& options)
      : options_(options),
        host_loads_("kvatlas-load", options.threads, max_waiting_tasks),
        disk_writes_("kvatlas-write", (options.threads + 1) / 2, max_waiting_tasks) {}

  std::shared_ptr<Job> start(Transfer transfer) {
    auto job = std::make_shared<Job>(std::move(transfer), state_);
    const Storage* const to = job->transfer().to.get();
    const std::uint32_t blocks = job->all().count;
    if (blocks == 0) {
      job->finish(0);
    } else if (state_->unfinished_jobs > options_.max_transfers) {
      job->fail(job->all(), fmt::format("{} transfers are already in flight", options_.max_transfers));
      job->finish(blocks);
    } else if (to != nullptr && DevicePath::serves(*job->transfer().from, *to)) {
      (to->memory() == Memory::device ? to_device_ : from_device_).start(job);
    } else {
      Executor& queue = job->writes_to_disk() ? disk_writes_ : host_loads_;
      const std::uint32_t step = blocks_per_task(*job, options_.threads);
      for (std::uint32_t first = 0; first < blocks; first += step) {
        run_on(queue, [job, slice = Slice{first, std::min(step, blocks - first)}] { move_on_host(*job, slice); });
      }
    }
    return job;
  }

  void close() {
    state_->closing = true;
    host_loads_.close();
    disk_writes_.close();
    to_device_.close();
    from_device_.close();
  }

 private:
  const TransferOptions options_;
  const std::shared_ptr<EngineState> state_ = std::make_shared<EngineState>();
  // A request waits for a load and for no write, so writes have threads of their own.
  Executor host_loads_;
  Executor disk_writes_;
  DevicePath to_device_;
  DevicePath from_device_;
};

TransferEngine::TransferEngine(const TransferOptions& options) {
  if (options.threads == 0 || options.threads > max_threads) {
    refuse("threads must be from 1 to {}, not {}", max_threads, options.threads);
  }
  if (options.max_transfers == 0) refuse("max_transfers must be at least 1");
  impl_ = std::make_unique<Impl>(options);
}

TransferEngine::~TransferEngine() { impl_->close(); }

Completion TransferEngine::submit(Transfer transfer) {
  check(transfer);
  return Completion(impl_->start(std::move(transfer)));
}

}  // namespace kvatlas::gpu
