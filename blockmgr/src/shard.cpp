#include "shard.hpp"

#include <kvatlas/blockmgr/leader.hpp>

#include "base/log.hpp"
#include "events/block_hashing.hpp"

#include <algorithm>
#include <numeric>

namespace kvatlas::blockmgr {
namespace {

std::uint64_t disk_stride(const gpu::Layout& layout) {
  return (layout.block_bytes() + gpu::disk_alignment - 1) / gpu::disk_alignment * gpu::disk_alignment;
}

std::uint32_t blocks_in(const char* tier, const TierSize& size, std::uint64_t block_bytes, std::uint32_t ranks) {
  if (size.blocks == 0 && size.gigabytes == 0) return 0;
  const double blocks =
      size.blocks != 0 ? size.blocks : size.gigabytes * 1e9 / static_cast<double>(block_bytes * ranks);
  if (!(blocks >= 1 && blocks <= max_tier_blocks)) {
    throw std::invalid_argument(fmt::format("the {} tier would hold {:g} blocks of {} bytes, but must hold 1 to {}",
                                            tier, blocks, block_bytes * ranks, max_tier_blocks));
  }
  return static_cast<std::uint32_t>(blocks);
}

/// Leaves out the number of blocks and their addresses, which do not change what a block's bytes mean.
std::uint64_t identity_of(const TierWorkerOptions& options) {
  std::string text;
  for (const std::string& part : {options.tiers.model, options.tiers.revision, options.tiers.format}) {
    text += fmt::format("{}:{} ", part.size(), part);
  }
  text += fmt::format("{}/{}", options.rank, options.ranks);
  for (const std::size_t offset : options.device->layout().layer_offsets()) text += fmt::format(" {}", offset);
  return hash_bytes(text);
}

}  // namespace

CopyResult total_failure(std::size_t blocks, std::string error) {
  CopyResult result{std::vector<std::uint32_t>(blocks), std::move(error)};
  std::iota(result.failed.begin(), result.failed.end(), 0U);
  return result;
}

Shard::Shard(const TierWorkerOptions& options) : tiers_{options.device} {
  if (!options.device) throw std::invalid_argument("a worker needs the device's memory");
  if (options.rank >= options.ranks || options.ranks > max_ranks) {
    throw std::invalid_argument(fmt::format("there is no rank {} of {}: ranks count from 0, and {} is the most",
                                            options.rank, options.ranks, max_ranks));
  }
  const gpu::Layout& layout = options.device->layout();
  const std::uint32_t host_blocks = blocks_in("host", options.tiers.host, layout.block_bytes(), options.ranks);
  const std::uint32_t disk_blocks =
      blocks_in("disk", options.tiers.disk, disk_stride(layout) + DiskIndex::record_bytes, options.ranks);
  if (disk_blocks > 0) open_disk(options, disk_blocks);
  if (host_blocks > 0) {
    tiers_[static_cast<std::size_t>(Tier::host)] =
        gpu::Storage::allocate(gpu::Memory::pinned, layout.packed(host_blocks), options.device->device());
  }
  if (!options.tiers.peers.listen.empty()) open_peers(options);
}

void Shard::open_peers(const TierWorkerOptions& options) {
  if (options.tiers.model.empty()) throw std::invalid_argument("peers need the model's name, to tell its blocks apart");
  if (capacity(Tier::host) + capacity(Tier::disk) == 0) throw std::invalid_argument("peers need a host or disk tier");
  const peer::Blocks blocks{identity_of(options), options.device->layout(), storage(Tier::host),
                            std::bind_front(&Shard::stage, this)};
  peers_ = std::make_unique<peer::Node>(options.tiers.peers, options.rank, blocks);
}

std::size_t Shard::stage(std::span<const LentBlock> blocks, const std::shared_ptr<gpu::Storage>& memory) {
  const Tier tier = blocks.front().tier;
  gpu::Transfer transfer{.from = storage(tier), .to = memory};
  if (tier == Tier::device) transfer.after = after_compute();
  for (const LentBlock& block : blocks) {
    if (tier == Tier::disk) {
      const std::optional<std::uint64_t> checksum = index_->checksum(block.id, block.key);
      if (!checksum) break;
      transfer.checksums.push_back(*checksum);
    }
    transfer.blocks.push_back(
        {static_cast<std::uint32_t>(block.id), static_cast<std::uint32_t>(transfer.blocks.size())});
  }
  const std::size_t asked = transfer.blocks.size();
  const gpu::TransferResult result = engine_.submit(std::move(transfer)).wait();
  return result.ok() ? asked : result.failed.front();
}

void Shard::open_disk(const TierWorkerOptions& options, std::uint32_t blocks) {
  const TierOptions& tiers = options.tiers;
  if (tiers.disk_dir.empty()) throw std::invalid_argument("a disk tier needs a folder: set disk_dir");
  if (tiers.model.empty()) throw std::invalid_argument("a disk tier needs the model's name, to tell its blocks apart");
  make_private_folder(tiers.disk_dir);
  const std::string stem = fmt::format("{}/rank-{}", tiers.disk_dir, options.rank);
  const gpu::Layout& layout = options.device->layout();
  const std::uint64_t stride = disk_stride(layout);

  block_file_.emplace(stem + ".blocks");
  block_file_->shrink(blocks * stride);
  space_.emplace(*block_file_, stride).warn_if_too_small(blocks, options.ranks);
  index_.emplace(stem + ".index", identity_of(options), blocks, block_file_->size() / stride);
  index_->keep_seals_in(stem + ".seals");
  const auto& disk = tiers_[static_cast<std::size_t>(Tier::disk)] =
      gpu::Storage::open_file(block_file_->path(), layout.packed(blocks), {.direct_io = tiers.direct_io});
  if (tiers.direct_io && !disk->direct_io()) {
    log::info("{} has no direct I/O, so the disk tier goes through the page cache", tiers.disk_dir);
  }
}

struct Shard::Plan {
  CopyOrder order;
  /// For each block of the transfer, its position in the order.
  std::vector<std::uint32_t> positions;
  /// The blocks that are left out of the transfer.
  CopyResult refused;
  std::uint64_t generation = 0;
  std::unique_ptr<DiskSpace::Claim> room;

  bool only_checks() const { return order.from == Tier::disk && order.to == Tier::disk; }
  bool writes_to_disk() const { return order.to == Tier::disk && !only_checks(); }
};

gpu::Fence Shard::after_compute() const {
  const gpu::Storage& device = *storage(Tier::device);
  return device.memory() == gpu::Memory::device ? gpu::Fence(compute_stream_, device.device()) : gpu::Fence();
}

gpu::Transfer Shard::prepare(Plan& plan) {
  const CopyOrder& order = plan.order;
  gpu::Transfer transfer{.from = storage(order.from), .to = storage(order.to)};
  if (!transfer.from || !transfer.to || (order.from == order.to && !plan.only_checks())) {
    throw std::invalid_argument("the worker has no such pair of tiers");
  }
  if (plan.only_checks()) transfer.to = nullptr;
  if (index_) plan.generation = index_->generation();
  if (plan.writes_to_disk()) plan.room = std::make_unique<DiskSpace::Claim>(*space_);
  for (std::uint32_t position = 0; position < order.blocks.size(); ++position) {
    const BlockCopy& block = order.blocks[position];
    if (plan.room && !plan.room->add(static_cast<std::uint32_t>(block.to))) {
      plan.refused.failed.push_back(position);
      plan.refused.error = "the disk is nearly full, so the tier has stopped growing";
      plan.refused.no_room = true;
      continue;
    }
    if (plan.writes_to_disk()) index_->erase(block.to);
    if (order.from == Tier::disk) {
      const std::optional<std::uint64_t> checksum = index_->checksum(block.from, block.key);
      if (!checksum) {
        plan.refused.failed.push_back(position);
        plan.refused.error = "the disk no longer holds the block";
        continue;
      }
      transfer.checksums.push_back(*checksum);
    }
    plan.positions.push_back(position);
    transfer.blocks.push_back({static_cast<std::uint32_t>(block.from), static_cast<std::uint32_t>(block.to)});
  }
  if (order.from == Tier::device || order.to == Tier::device) transfer.after = after_compute();
  return transfer;
}

CopyResult Shard::conclude(const Plan& plan, const gpu::TransferResult& result) {
  CopyResult outcome = plan.refused;
  if (!result.ok()) outcome.error = result.error;
  for (std::uint32_t i = 0; i < plan.positions.size(); ++i) {
    const BlockCopy& block = plan.order.blocks[plan.positions[i]];
    if (std::ranges::binary_search(result.failed, i)) {
      outcome.failed.push_back(plan.positions[i]);
      if (plan.order.from == Tier::disk) index_->erase_damaged(block.from, block.key);
    } else if (plan.writes_to_disk()) {
      index_->record(block.to, block.key, result.checksums[i], plan.generation, block.seal);
    }
  }
  if (plan.order.to <= plan.order.from && result.started) {
    // Reads overlap, and the time that they share must count only once.
    const Time now = Clock::now();
    const Time earlier_end = read_until_[static_cast<std::size_t>(plan.order.from)].exchange(now);
    outcome.read_time = now - std::clamp(earlier_end, std::min(*result.started, now), now);
  }
  return outcome;
}

gpu::Completion Shard::load_layers(std::vector<gpu::BlockMove> blocks, gpu::LayerRange layers) {
  return engine_.submit({.from = storage(Tier::host),
                         .to = storage(Tier::device),
                         .blocks = std::move(blocks),
                         .layers = layers,
                         .after = after_compute()});
}

std::optional<gpu::Completion> Shard::copy(CopyOrder order, const std::function<void(CopyResult)>& done,
                                           std::optional<Time> deadline) {
  if (!order.peer.empty() && peers_) {
    const Time timeout = Clock::now() + order.timeout;
    peers_->fetch(std::move(order), std::min(timeout, deadline.value_or(timeout)), done);
    return std::nullopt;
  }
  const auto plan = std::make_shared<Plan>(Plan{std::move(order)});
  std::optional<gpu::Completion> completion;
  try {
    gpu::Transfer transfer = prepare(*plan);
    transfer.deadline = deadline;
    completion = engine_.submit(std::move(transfer));
  } catch (const std::exception& error) {
    plan->room.reset();
    done(total_failure(plan->order.blocks.size(), error.what()));
    return std::nullopt;
  }
  completion->then([this, plan, done](const gpu::TransferResult& result) {
    plan->room.reset();
    done(conclude(*plan, result));
  });
  return completion;
}

}  // namespace kvatlas::blockmgr
