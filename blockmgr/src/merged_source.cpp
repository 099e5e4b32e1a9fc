#include "blockmgr/merged_source.hpp"

#include <unordered_map>

namespace kvatlas::blockmgr {
namespace {

/// Each tier's names, once for each copy, as a publisher has them now.
class Holdings final : public EventSink {
 public:
  explicit Holdings(Publisher& publisher) { publisher.dump(*this); }

  std::vector<BlockName> in(Tier tier) {
    std::vector<BlockName> names;
    for (const auto& [name, copies] : of(tier)) names.insert(names.end(), copies, name);
    return names;
  }

 private:
  std::unordered_map<BlockName, std::size_t>& of(Tier tier) { return copies_[static_cast<std::size_t>(tier)]; }

  void stored(Tier tier, std::optional<BlockName>, std::span<const StoredBlock> blocks) override {
    for (const StoredBlock& block : blocks) ++of(tier)[block.name];
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    for (const BlockName name : names) ++of(tier)[name];
  }
  void removed(Tier tier, std::span<const BlockName> names) override {
    for (const BlockName name : names) {
      if (std::size_t& copies = of(tier)[name]; copies > 0) --copies;
    }
  }
  void cleared() override { copies_ = {}; }

  std::array<std::unordered_map<BlockName, std::size_t>, tier_count> copies_;
};

/// Passes the engine's events on, with a clear narrowed to the device.
class DeviceEvents final : public EventSink {
 public:
  explicit DeviceEvents(Publisher& publisher) : publisher_(publisher) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    publisher_.stored(tier, parent, blocks);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override { publisher_.stored_by_name(tier, names); }
  void removed(Tier tier, std::span<const BlockName> names) override { publisher_.removed(tier, names); }
  void cleared() override { publisher_.removed(Tier::device, Holdings(publisher_).in(Tier::device)); }

 private:
  Publisher& publisher_;
};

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
  DeviceEvents device(publisher_);
  batch_.play(device);
  if (normaliser_.problem() == problem_) return;
  SourceInfo info = publisher_.info();
  info.problem = problem_ = normaliser_.problem();
  publisher_.set_info(info);
}

void MergedSource::cleared() {
  Holdings held(publisher_);
  if (held.in(Tier::device).empty()) return publisher_.cleared();
  for (const Tier tier : {Tier::host, Tier::disk}) publisher_.removed(tier, held.in(tier));
}

}  // namespace kvatlas::blockmgr
