// What an engine's connector needs: a manager below the engine's own device cache, with its events.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>

#include "connector_events.hpp"
#include "engine_watcher.hpp"
#include "tiers.hpp"

namespace kvatlas::python {
namespace {

using Ids = std::vector<std::uint32_t>;
/// Blocks of other cache groups than the chain's: the group, and the tokens up to the block's end.
using Others = std::vector<std::pair<std::uint32_t, std::size_t>>;

struct Offloading {
  Offloading(BlockManagerOptions options, const PublisherOptions& publishing, const OtherGroups& groups,
             bool keep_events)
      : key(publishing.source), events(publishing, groups, keep_events), manager((options.events = &events, options)) {
    if (events.source) manager.take_orders_from(events.source->publisher());
  }

  const SourceKey key;
  ConnectorEvents events;
  BlockManager manager;
  std::optional<EngineWatcher> watcher;
};

using Offloader = Held<Offloading>;
using Loan = AbandonedInChild<HostLoan>;

/// One thread at a time uses it.
struct Request {
  AbandonedInChild<OffloadSlot> slot;
  std::uint32_t block_size;
  bool has_peers;
  /// The seal of the chain's last block.
  std::optional<Seal> last_seal;
};

void make_offloader(Offloader* self, Tiers& tiers, std::int64_t block_size, bool disk_filter, bool keep_events,
                    const std::string& nats, const std::string& name_space, const std::string& model,
                    const std::string& worker, const std::string& routing_group, std::uint32_t dp_rank,
                    const std::string& url, const OtherGroups& groups, std::uint32_t device_blocks) {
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
  if (device_blocks > 0) publishing.info.capacity_blocks[0] = device_blocks;
  new (self) Offloader(make_released<Offloading>(options, publishing, groups, keep_events));
  self->needs_threads();
}

void watch_engine(const Offloader& self, const std::string& engine, const std::string& endpoint, bool bind,
                  const std::string& replay_endpoint) {
  self.call([&](Offloading& own) {
    Publisher& publisher = own.events.source.value().publisher();
    own.watcher.emplace(
        publisher, own.key,
        EngineSourceOptions{.engine = {parse_engine_kind(engine), own.manager.block_size()},
                            .address = {.endpoint = endpoint, .bind = bind, .replay_endpoint = replay_endpoint},
                            .url = publisher.info().url});
  });
}

std::vector<Seal> to_seals(const nb::bytes& bytes) {
  if (bytes.size() % sizeof(Seal) != 0) throw std::invalid_argument("a seal has 16 bytes");
  std::vector<Seal> seals(bytes.size() / sizeof(Seal));
  std::ranges::copy(std::as_bytes(std::span(bytes.c_str(), bytes.size())),
                    std::as_writable_bytes(std::span(seals)).begin());
  return seals;
}

std::vector<BlockId> to_block_ids(const std::vector<std::uint32_t>& numbers) {
  std::vector<BlockId> ids;
  ids.reserve(numbers.size());
  for (const std::uint32_t number : numbers) ids.push_back(BlockId{number});
  return ids;
}

std::vector<GroupBlock> to_group_blocks(const Others& others) {
  std::vector<GroupBlock> blocks;
  blocks.reserve(others.size());
  for (const auto& [group, end] : others) blocks.push_back({group, end});
  return blocks;
}

nb::bytes locate(const Request& self, std::size_t first, std::size_t end) {
  const std::vector<Tier> tiers = self.slot.value.locate(first, end);
  static_assert(sizeof(Tier) == 1);
  return nb::bytes(tiers.data(), tiers.size());
}

nb::bytes locate_group(const Request& self, std::uint32_t group, std::size_t block_size, std::size_t first,
                       std::size_t end) {
  std::vector<GroupBlock> blocks;
  for (std::size_t block = first; block < end; ++block) blocks.push_back({group, (block + 1) * block_size});
  std::string tiers;
  for (const auto tier : self.slot.value.locate(blocks)) tiers += static_cast<char>(tier.value_or(Tier::device));
  return nb::bytes(tiers.data(), tiers.size());
}

std::vector<std::uint64_t> append(Request& self, const Integers& integers, const Text& lora_name,
                                  const Text& cache_salt, const std::map<std::size_t, std::vector<std::uint64_t>>& keys,
                                  const std::string& adapter_weights, const std::optional<nb::bytes>& given_seals) {
  const Tokens tokens(integers);
  const HashSeed seed = to_seed(lora_name, cache_salt);
  std::vector<LocalHash> locals = local_hashes(tokens.span(), self.block_size, seed);
  for (const auto& [block, extra] : keys) {
    LocalHash& local = locals.at(block);
    local = local_hash(tokens.span().subspan(block * self.block_size, self.block_size), seed, extra);
  }
  std::vector<Seal> seals = given_seals ? to_seals(*given_seals) : std::vector<Seal>(locals.size());
  for (std::size_t block = 0; self.has_peers && !given_seals && block < locals.size(); ++block) {
    if (!self.last_seal) self.last_seal = seal_scope(adapter_weights + lora_name.value_or(""), cache_salt.value_or(""));
    const auto extra = keys.find(block);
    self.last_seal = seals[block] =
        seal_block(*self.last_seal, tokens.span().subspan(block * self.block_size, self.block_size), seed,
                   extra == keys.end() ? std::span<const std::uint64_t>() : extra->second);
  }
  self.slot.value.append(locals, seals);
  return to_numbers(self.slot.value.hashes().last(locals.size()));
}

void bind_offload_slot(nb::module_& module) {
  const nb::call_guard<WithoutGil> released;
  nb::class_<Loan>(module, "HostLoan", "Blocks of the host tier, which stay as they are while this object lives.")
      .def_prop_ro("blocks", [](const Loan& self) { return to_numbers(self.value.blocks); });
  nb::class_<Request>(module, "OffloadSlot", "One request of a connector.")
      .def("append", append, "tokens"_a, "lora_name"_a.none(), "cache_salt"_a.none(), "keys"_a,
           "adapter_weights"_a = "", "seals"_a = nb::none(),
           "Adds whole blocks, some with further keys, and returns their sequence hashes.")
      .def(
          "find",
          [](Request& self, const nb::bytes& bytes) {
            const std::vector<Seal> seals = to_seals(bytes);
            const WithoutGil without_gil;
            return self.slot.value.find(seals);
          },
          "seals"_a, "How many of these blocks are held. The chain becomes the prefix that ends with them.")
      .def("__len__", [](const Request& self) { return self.slot.value.hashes().size(); })
      .def(
          "wait_for_arrivals",
          [](Request& self, double timeout) {
            const auto limit = to_duration(timeout);
            const WithoutGil without_gil;
            return self.slot.value.wait_for_arrivals(limit);
          },
          "timeout"_a)
      .def(
          "hash_of",
          [](const Request& self, std::uint32_t group, std::size_t end) {
            return static_cast<std::uint64_t>(self.slot.value.hash_of({group, end}));
          },
          "group"_a, "end"_a)
      .def("locate", locate, "first"_a, "end"_a, "The value of each block's tier, up to the first that none holds.")
      .def("locate_group", locate_group, "group"_a, "block_size"_a, "first"_a, "end"_a,
           "The value of each block's tier, or 0 if none holds it.")
      .def(
          "match",
          [](Request& self, std::size_t first, std::size_t end, const Others& others) {
            return self.slot.value.match(first, end, to_group_blocks(others));
          },
          "first"_a, "end"_a, "others"_a = Others())
      .def(
          "read_ahead",
          [](Request& self, std::size_t end, const Others& others) {
            self.slot.value.read_ahead(end, to_group_blocks(others));
          },
          "end"_a, "others"_a)
      .def(
          "lend", [](Request& self, const Ids& blocks) { return Loan(self.slot.value.lend(to_block_ids(blocks))); },
          "blocks"_a, released)
      .def(
          "load", [](Request& self, const Ids& blocks) { self.slot.value.load(to_block_ids(blocks)); }, "blocks"_a,
          released)
      .def_prop_ro("fetching", [](const Request& self) { return self.has_peers && self.slot.value.fetching(); })
      .def_prop_ro("loading", [](const Request& self) { return self.slot.value.loading(); })
      .def(
          "wait", [](Request& self) { return self.slot.value.wait(); }, released)
      .def(
          "store",
          [](Request& self, std::size_t first, const Ids& blocks) {
            self.slot.value.store(first, to_block_ids(blocks));
          },
          "first"_a, "blocks"_a)
      .def(
          "store_others",
          [](Request& self, const Others& others, const Ids& blocks) {
            self.slot.value.store(to_group_blocks(others), to_block_ids(blocks));
          },
          "others"_a, "blocks"_a)
      .def("release", [](Request& self) { self.slot.value.release(); });
}

/// A copy from the host tier to the device, in stages of whole layers.
class LayerLoad {
 public:
  /// `stages` has the number of layers in each.
  LayerLoad(const Tiers& tiers, const Ids& host, const Ids& device, const Ids& stages) {
    const auto worker = std::dynamic_pointer_cast<TierWorker>(tiers.share());
    if (!worker) throw std::invalid_argument("only a Worker can load by layer");
    if (host.size() != device.size()) throw std::invalid_argument("each host block needs one device block");
    std::vector<gpu::BlockMove> moves;
    moves.reserve(host.size());
    for (std::size_t i = 0; i < host.size(); ++i) moves.push_back({host[i], device[i]});
    const WithoutGil released;
    std::uint32_t first = 0;
    for (const std::uint32_t layers : stages) {
      stages_.push_back(worker->load_layers(moves, {first, layers}));
      first += layers;
    }
  }

  /// Call it without the GIL.
  void wait(std::size_t stage, std::chrono::milliseconds timeout) const {
    const auto result = stages_.at(stage).wait_for(timeout);
    if (result && result->ok()) return;
    for (const gpu::Completion& other : stages_) other.cancel();
    throw std::runtime_error("kvatlas cannot copy blocks from host memory to the GPU: " +
                             (result ? result->error : "the copy took longer than transfer_timeout_s"));
  }

  bool ready() const { return std::ranges::all_of(stages_, &gpu::Completion::ready); }

 private:
  std::vector<gpu::Completion> stages_;
};

void bind_layer_load(nb::module_& module) {
  nb::class_<LayerLoad>(module, "LayerLoad", "A copy from the host tier to the device, in stages of whole layers.")
      .def(nb::init<const Tiers&, const Ids&, const Ids&, const Ids&>(), "worker"_a, "host_blocks"_a, "device_blocks"_a,
           "stages"_a)
      .def(
          "wait",
          [](const LayerLoad& self, std::size_t stage, double timeout) {
            const auto limit = to_duration(timeout);
            const WithoutGil released;
            self.wait(stage, limit);
          },
          "stage"_a, "timeout"_a, "Raises RuntimeError if the stage fails or is late.")
      .def_prop_ro("ready", &LayerLoad::ready);
}

}  // namespace

void bind_connector(nb::module_& module) {
  bind_offload_slot(module);
  bind_layer_load(module);
  nb::class_<Offloader> type(module, "Offloader", "A connector's block manager and publisher.");
  type.def("__init__", make_offloader, "tiers"_a, "block_size"_a, nb::kw_only(), "disk_filter"_a, "keep_events"_a,
           "nats"_a, "namespace"_a, "model"_a, "worker"_a, "routing_group"_a, "dp_rank"_a, "url"_a,
           "groups"_a = OtherGroups(), "device_blocks"_a = 0)
      .def("watch_engine", watch_engine, "engine"_a, "endpoint"_a = "", "bind"_a = false, "replay_endpoint"_a = "",
           "Publishes the engine's own events too. Without an endpoint, they are polled at its URL.")
      .def(
          "open",
          [](const Offloader& self, Priority priority) {
            BlockManager& manager = self.share()->manager;
            return Request{manager.open_offload(priority), manager.block_size(), !manager.peer_info().address.empty()};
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
      .def(
          "read_stats",
          [](const Offloader& self, Tier tier) {
            const ReadStats stats = self.share()->manager.read_stats(tier);
            return std::tuple(stats.timed_blocks, stats.seconds, stats.pending_blocks);
          },
          "tier"_a, "The blocks whose reads were timed, the seconds that they took, and the blocks being read now.")
      .def(
          "peer_stats",
          [](const Offloader& self) {
            const PeerStats stats = self.share()->manager.peer_stats();
            std::map<std::string, std::uint64_t> fetches;
            for (std::size_t i = 0; i < stats.fetches.size(); ++i)
              fetches.emplace(fetch_outcome_names.at(i), stats.fetches.at(i));
            return std::tuple(fetches, stats.fetched_blocks, stats.lent_blocks, stats.collisions);
          },
          "The fetches by outcome, the blocks fetched and lent, and the collisions.")
      .def(
          "measure_disk", [](const Offloader& self, std::size_t blocks) { self.share()->manager.measure_disk(blocks); },
          "blocks"_a)
      .def(
          "drain",
          [](const Offloader& self, double timeout) {
            const auto limit = to_duration(timeout);
            return self.call([&](Offloading& own) { return own.manager.drain(limit); });
          },
          "timeout"_a)
      .def(
          "set_rates",
          [](const Offloader& self, float prefill, float host, float disk) {
            if (auto& source = self.share()->events.source) source->publisher().set_rates({prefill, host, disk});
          },
          "prefill"_a, "host"_a, "disk"_a)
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
