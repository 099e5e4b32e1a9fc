// What the vLLM connector needs: a manager below an engine's own device cache, with its events.
#include <nanobind/stl/map.h>
#include <nanobind/stl/tuple.h>

#include <mutex>

#include "blockmgr/merged_source.hpp"
#include "tiers.hpp"

namespace kvatlas::python {
namespace {

/// What happened ("stored", "removed" or "cleared"), where, and to which sequence hashes.
using Change = std::tuple<std::string, Tier, std::vector<std::uint64_t>>;

/// Passes the manager's events to the publisher, and keeps them for Python, as far as each is wanted.
class TierEvents final : public EventSink {
 public:
  TierEvents(const PublisherOptions& publishing, bool keep) : keep_(keep) {
    if (!publishing.nats.url.empty()) source.emplace(publishing);
  }

  std::optional<blockmgr::MergedSource> source;

  std::vector<Change> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(changes_, {});
  }

  bool has_changes() {
    const std::scoped_lock lock(mutex_);
    return !changes_.empty();
  }

 private:
  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    if (source) source->stored(tier, parent, blocks);
    std::vector<BlockName> names;
    for (const StoredBlock& block : blocks) names.push_back(block.name);
    note("stored", tier, names);
  }

  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    if (source) source->stored_by_name(tier, names);
    note("stored", tier, names);
  }

  void removed(Tier tier, std::span<const BlockName> names) override {
    if (source) source->removed(tier, names);
    note("removed", tier, names);
  }

  void cleared() override {
    if (source) source->cleared();
    for (const Tier tier : {Tier::host, Tier::disk}) note("cleared", tier, {});
  }

  void note(const char* kind, Tier tier, std::span<const BlockName> names) {
    if (!keep_) return;
    const std::scoped_lock lock(mutex_);
    changes_.emplace_back(kind, tier, to_numbers(names));
  }

  bool keep_;
  std::mutex mutex_;
  std::vector<Change> changes_;
};

struct Offloading {
  Offloading(BlockManagerOptions options, const PublisherOptions& publishing, bool keep_events)
      : events(publishing, keep_events), manager((options.events = &events, options)) {}

  TierEvents events;
  BlockManager manager;
};

using Offloader = Held<Offloading>;

/// Only the scheduler's thread uses it.
struct Request {
  OffloadSlot slot;
  std::uint32_t block_size;
};

void make_offloader(Offloader* self, Tiers& tiers, std::int64_t block_size, bool disk_filter, bool keep_events,
                    const std::string& nats, const std::string& name_space, const std::string& model,
                    const std::string& worker, const std::string& routing_group, std::uint32_t dp_rank,
                    const std::string& url) {
  const BlockManagerOptions options{
      .block_size = to_block_size(block_size), .storage = tiers.share_exclusively(), .disk_filter = disk_filter};
  auto publishing = PublisherOptions::from_environment();
  publishing.nats.url = nats;
  publishing.nats.name_space = name_space;
  publishing.source = {model, routing_group, worker.empty() ? publishing.source.worker : worker, dp_rank};
  publishing.info.block_size = options.block_size;
  publishing.info.url = url;
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    publishing.info.capacity_blocks[tier] = options.storage->capacity(static_cast<Tier>(tier));
  }
  new (self) Offloader(make_released<Offloading>(options, publishing, keep_events));
}

std::vector<BlockId> to_block_ids(const std::vector<std::uint32_t>& numbers) {
  std::vector<BlockId> ids;
  ids.reserve(numbers.size());
  for (const std::uint32_t number : numbers) ids.push_back(BlockId{number});
  return ids;
}

std::vector<std::uint64_t> append(Request& self, const Integers& integers, const Text& lora_name,
                                  const Text& cache_salt,
                                  const std::map<std::size_t, std::vector<std::uint64_t>>& keys) {
  const Tokens tokens(integers);
  const HashSeed seed = to_seed(lora_name, cache_salt);
  std::vector<LocalHash> locals = local_hashes(tokens.span(), self.block_size, seed);
  for (const auto& [block, extra] : keys) {
    LocalHash& local = locals.at(block);
    local = local_hash(tokens.span().subspan(block * self.block_size, self.block_size), seed, extra);
  }
  self.slot.append(locals);
  return to_numbers(self.slot.hashes().last(locals.size()));
}

void bind_offload_slot(nb::module_& module) {
  using Ids = std::vector<std::uint32_t>;
  const nb::call_guard<WithoutGil> released;
  nb::class_<Request>(module, "OffloadSlot", "One request of the vLLM connector.")
      .def("append", append, "tokens"_a, "lora_name"_a.none(), "cache_salt"_a.none(), "keys"_a,
           "Adds whole blocks, some with further keys, and returns their sequence hashes.")
      .def(
          "match", [](Request& self, std::size_t first, std::size_t end) { return self.slot.match(first, end); },
          "first"_a, "end"_a)
      .def(
          "load", [](Request& self, const Ids& blocks) { self.slot.load(to_block_ids(blocks)); }, "blocks"_a, released)
      .def_prop_ro("loading", [](const Request& self) { return self.slot.loading(); })
      .def(
          "wait", [](Request& self) { return self.slot.wait(); }, released)
      .def(
          "store",
          [](Request& self, std::size_t first, const Ids& blocks) { self.slot.store(first, to_block_ids(blocks)); },
          "first"_a, "blocks"_a)
      .def("release", [](Request& self) { self.slot.release(); });
}

}  // namespace

void bind_connector(nb::module_& module) {
  bind_offload_slot(module);
  nb::class_<Offloader> type(module, "Offloader", "The vLLM connector's block manager and publisher.");
  type.def("__init__", make_offloader, "tiers"_a, "block_size"_a, nb::kw_only(), "disk_filter"_a, "keep_events"_a,
           "nats"_a, "namespace"_a, "model"_a, "worker"_a, "routing_group"_a, "dp_rank"_a, "url"_a)
      .def(
          "open",
          [](const Offloader& self, Priority priority) {
            BlockManager& manager = self.share()->manager;
            return Request{manager.open_offload(priority), manager.block_size()};
          },
          "priority"_a)
      .def(
          "reclaim",
          [](const Offloader& self, const std::vector<std::uint32_t>& blocks) {
            self.call([&](Offloading& own) { own.manager.reclaim(to_block_ids(blocks)); });
          },
          "blocks"_a)
      .def("reset", [](const Offloader& self) { self.call([](Offloading& own) { own.manager.reset(); }); })
      .def(
          "stats", [](const Offloader& self, Tier tier) { return self.share()->manager.stats(tier); }, "tier"_a)
      .def("take_events", [](const Offloader& self) { return self.share()->events.take(); })
      .def_prop_ro(
          "events_pending",
          [](const Offloader& self) { return !self.share()->manager.drain({}) || self.share()->events.has_changes(); })
      .def_prop_ro("publishes", [](const Offloader& self) { return self.share()->events.source.has_value(); })
      .def(
          "publish_device_events",
          [](const Offloader& self, const nb::bytes& batch) {
            const std::string_view payload(batch.c_str(), batch.size());
            self.call([&](Offloading& own) { own.events.source.value().read_engine_events(payload); });
          },
          "batch"_a)
      .def(
          "set_load",
          [](const Offloader& self, std::uint32_t running, std::uint32_t waiting) {
            if (auto& source = self.share()->events.source) source->publisher().set_load(running, waiting);
          },
          "running"_a, "waiting"_a);
  make_closable(type, "Lets queued offloads finish, and says goodbye.");
}

}  // namespace kvatlas::python
