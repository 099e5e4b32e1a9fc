#include "blockmgr/merged_source.hpp"

namespace kvatlas::blockmgr {
namespace {

PublisherOptions counting_copies(PublisherOptions options) {
  options.count_copies = true;
  return options;
}

}  // namespace

MergedSource::MergedSource(PublisherOptions options)
    : normaliser_({.block_size = options.info.block_size}), publisher_(counting_copies(std::move(options))) {}

void MergedSource::read_engine_events(std::string_view payload) {
  batch_.reset();
  normaliser_.read(payload, batch_);
  batch_.play(publisher_);
  if (normaliser_.problem() == problem_) return;
  SourceInfo info = publisher_.info();
  info.problem = problem_ = normaliser_.problem();
  publisher_.set_info(info);
}

void MergedSource::cleared() {
  for (const Tier tier : {Tier::host, Tier::disk}) publisher_.cleared_tier(tier);
}

}  // namespace kvatlas::blockmgr
