#include "blockmgr/merged_source.hpp"

namespace kvatlas::blockmgr {
namespace {

PublisherOptions counting_copies(PublisherOptions options) {
  options.count_copies = true;
  return options;
}

}  // namespace

MergedSource::MergedSource(PublisherOptions options)
    : block_size_(options.info.block_size),
      normaliser_({.block_size = options.info.block_size}),
      publisher_(counting_copies(std::move(options))) {}

void MergedSource::read_engine_events(std::string_view payload) {
  batch_.reset();
  normaliser_.read(payload, batch_);
  SourceInfo engine;
  normaliser_.describe(engine);
  if (normaliser_.problem() != problem_ || engine.needs_resume_points[0] != device_needs_resume_points_) {
    SourceInfo info = publisher_.info();
    info.problem = problem_ = normaliser_.problem();
    info.needs_resume_points[0] = device_needs_resume_points_ = engine.needs_resume_points[0];
    publisher_.set_info(info);
  }
  batch_.play(publisher_);
}

void MergedSource::set_cache_groups(std::span<const CacheGroup> groups) {
  const std::lock_guard guard(mutex_);
  for (std::uint32_t group = 0; group < groups.size(); ++group) resume_points_.follow(group, groups[group]);
  SourceInfo info = publisher_.info();
  info.needs_resume_points[1] = info.needs_resume_points[2] = resume_points_.active();
  publisher_.set_info(info);
}

template <typename Change>
void MergedSource::track(Change change) {
  const std::lock_guard guard(mutex_);
  if (!resume_points_.active()) return;
  change();
  resume_points_.flush(block_size_, publisher_);
}

void MergedSource::group_stored(Tier tier, std::uint32_t group, std::span<const BlockName> names) {
  track([&] { resume_points_.group_stored(tier, group, names); });
}

void MergedSource::group_removed(Tier tier, std::uint32_t group, std::span<const BlockName> names) {
  track([&] { resume_points_.group_removed(tier, group, names); });
}

void MergedSource::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  publisher_.stored(tier, parent, blocks);
  track([&] { resume_points_.stored(tier, parent, blocks); });
}

void MergedSource::stored_by_name(Tier tier, std::span<const BlockName> names) {
  publisher_.stored_by_name(tier, names);
  track([&] { resume_points_.stored_by_name(tier, names); });
}

void MergedSource::removed(Tier tier, std::span<const BlockName> names) {
  publisher_.removed(tier, names);
  track([&] { resume_points_.removed(tier, names); });
}

void MergedSource::cleared() {
  track([&] { resume_points_.cleared(); });
  for (const Tier tier : {Tier::host, Tier::disk}) publisher_.cleared_tier(tier);
}

}  // namespace kvatlas::blockmgr
