#include <fmt/core.h>

#include <mutex>
#include <variant>

#include "tiers.hpp"

namespace kvatlas::python {
namespace {

/// A manager that keeps its event sink alive.
struct ManagerWithSink {
  ManagerWithSink(std::shared_ptr<EventSink> events, const BlockManagerOptions& options)
      : sink(std::move(events)), manager(options) {
    auto* publisher = dynamic_cast<Publisher*>(sink.get());
    if (!publisher) return;
    SourceInfo info = publisher->info();
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      info.capacity_blocks[tier] = manager.stats(static_cast<Tier>(tier)).capacity;
    }
    publisher->set_info(info);
  }

  std::shared_ptr<EventSink> sink;
  BlockManager manager;
};

void make_manager(Manager* self, Tiers& tiers, std::int64_t block_size, std::uint32_t device_blocks, bool disk_filter,
                  const Sink* events) {
  if (events && events->block_size != block_size) {
    throw std::invalid_argument(
        fmt::format("block_size is {}, but that of `events` is {}", block_size, events->block_size));
  }
  const auto sink = events ? events->share() : nullptr;
  const BlockManagerOptions options{.block_size = to_block_size(block_size),
                                    .device_blocks = device_blocks,
                                    .storage = tiers.share_exclusively(),
                                    .disk_filter = disk_filter,
                                    .events = sink.get()};
  const auto made = make_released<ManagerWithSink>(sink, options);
  new (self) Manager({made, &made->manager});
  self->needs_threads(tiers.has_lower_tiers() || dynamic_cast<Publisher*>(sink.get()) != nullptr);
}

/// It is used only with the GIL, which is what keeps two threads from registering it at once.
using BlockHandle = AbandonedInChild<std::variant<MutableBlock, Block>>;

template <typename Blocks>
std::vector<BlockHandle> handles_of(Blocks blocks) {
  std::vector<BlockHandle> handles;
  for (auto& block : blocks) handles.emplace_back(std::move(block));
  return handles;
}

std::optional<std::vector<BlockHandle>> allocate(const Manager& self, Tier tier, std::size_t count, double timeout) {
  auto blocks = self.call([=](BlockManager& manager) { return manager.allocate(tier, count, to_duration(timeout)); });
  if (!blocks) return std::nullopt;
  return handles_of(std::move(*blocks));
}

void register_block(const Manager& self, BlockHandle& handle, const BlockHandle* parent, const Integer& local_hash,
                    Priority priority) {
  auto* block = std::get_if<MutableBlock>(&handle.value);
  const Block* after = parent ? std::get_if<Block>(&parent->value) : nullptr;
  if (!block) throw std::invalid_argument("the block is already registered");
  if (parent && !after) throw std::invalid_argument("the parent is not registered");
  if (after && after->tier() != block->tier()) throw std::invalid_argument("the parent is in another tier");
  const LocalHash local{to_hash(local_hash)};
  BlockManager& manager = *self.share();
  handle.value = manager.register_block(std::move(*block), after, local, priority);
}

/// Calls on a slot run without the GIL, so it needs a lock of its own.
struct LockedSlot {
  explicit LockedSlot(Slot opened) : slot(std::move(opened)) {}

  std::mutex mutex;
  Slot slot;
};

struct PythonSlot : Held<LockedSlot> {
  using Held::Held;

  template <typename Action>
  auto use(Action action) const {
    return call([&](LockedSlot& locked) {
      const std::lock_guard lock(locked.mutex);
      return action(locked.slot);
    });
  }
};

template <auto method, typename... Args>
auto on_slot(const PythonSlot& self, Args... args) {
  return self.use([&](Slot& slot) { return (slot.*method)(args...); });
}

/// For the methods that wait for the slot's loads. The interpreter gets a turn ten times a second, so that Ctrl-C
/// works.
template <auto method, typename... Args>
auto on_loaded_slot(const PythonSlot& self, Args... args) {
  using Result = std::invoke_result_t<decltype(method), Slot&, Args...>;
  std::conditional_t<std::is_void_v<Result>, std::monostate, Result> result{};
  const auto attempt = [&](Slot& slot) {
    if (!slot.wait_for(std::chrono::milliseconds(100))) return false;
    if constexpr (std::is_void_v<Result>) {
      (slot.*method)(args...);
    } else {
      result = (slot.*method)(args...);
    }
    return true;
  };
  while (!self.use(attempt)) {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }
  return static_cast<Result>(result);
}

template <auto method>
std::vector<std::uint64_t> numbers_of_slot(const PythonSlot& self) {
  return self.use([](Slot& slot) { return to_numbers((slot.*method)()); });
}

PythonSlot open_slot(const Manager& self, const Integers& prompt, const Text& lora_name, const Text& cache_salt,
                     Priority priority) {
  const Tokens tokens(prompt);
  PythonSlot slot(self.call([&](BlockManager& manager) {
    return std::make_shared<LockedSlot>(manager.open(
        tokens.span(),
        {to_seed(lora_name, cache_salt), priority, seal_scope(lora_name.value_or(""), cache_salt.value_or(""))}));
  }));
  slot.needs_threads();
  return slot;
}

void bind_slot(nb::module_& module) {
  nb::class_<CacheHit>(module, "CacheHit", "A cached prefix: blocks on the device, continued from host memory or disk.")
      .def_ro("device_blocks", &CacheHit::device_blocks)
      .def_ro("host_blocks", &CacheHit::host_blocks)
      .def_ro("disk_blocks", &CacheHit::disk_blocks)
      .def_ro("tokens", &CacheHit::tokens)
      .def("__repr__", repr_of_record);

  nb::class_<PythonSlot> type(module, "Slot", "One request's blocks.");
  type.def("match", on_slot<&Slot::match>, "Takes the longest cached prefix. Its blocks in lower tiers start loading.")
      .def("wait", on_loaded_slot<&Slot::wait>,
           "Waits for the loads, and returns the hit: shorter if one of them failed.")
      .def("allocate", on_loaded_slot<&Slot::allocate, std::size_t>, "tokens"_a,
           "Makes room for the first `tokens` tokens. False, with nothing changed, if too many blocks are in use.")
      .def(
          "append",
          [](const PythonSlot& self, const Integers& integers) {
            const Tokens tokens(integers);
            self.use([&](Slot& slot) { slot.append(tokens.span()); });
          },
          "tokens"_a, "Adds generated tokens.")
      .def("commit", on_loaded_slot<&Slot::commit, std::size_t>, "tokens"_a,
           "Says that the first `tokens` tokens are computed, which caches their whole blocks. Read block_ids anew.")
      .def("preempt", on_slot<&Slot::preempt>, "Gives the blocks back and keeps the tokens.")
      .def_prop_ro("loading", on_slot<&Slot::loading>, "Whether wait() would have to wait.")
      .def_prop_ro("block_ids", numbers_of_slot<&Slot::block_ids>, "The device blocks, in order.")
      .def_prop_ro("hashes", numbers_of_slot<&Slot::hashes>, "The sequence hash of each whole block.")
      .def_prop_ro("token_count", on_slot<&Slot::token_count>, "The prompt's tokens and the appended ones.");
  make_closable(type, "Gives the blocks back. They stay cached until their room is needed.");
}

void bind_tier_stats(nb::module_& module) {
  nb::class_<TierStats> type(module, "TierStats", "Counts of blocks: the first four as they are now, the rest totals.");
  for (const auto& [name, field] : {std::pair{"capacity", &TierStats::capacity},
                                    {"free", &TierStats::free},
                                    {"cached", &TierStats::cached},
                                    {"available", &TierStats::available},
                                    {"stored", &TierStats::stored},
                                    {"evicted", &TierStats::evicted},
                                    {"hits", &TierStats::hits},
                                    {"offloaded", &TierStats::offloaded},
                                    {"offloads_dropped", &TierStats::offloads_dropped},
                                    {"onboarded", &TierStats::onboarded},
                                    {"failed", &TierStats::failed}}) {
    type.def_ro(name, field);
  }
  type.def("__repr__", repr_of_record);
}

template <auto method, typename... Args>
auto on_manager(const Manager& self, Args... args) {
  return self.call([&](BlockManager& manager) { return (manager.*method)(args...); });
}

}  // namespace

void bind_manager(nb::module_& module) {
  bind_slot(module);
  bind_tier_stats(module);

  nb::class_<BlockHandle>(module, "BlockHandle")
      .def_prop_ro("id",
                   [](const BlockHandle& self) {
                     return std::visit([](const auto& block) { return static_cast<std::uint32_t>(block.id()); },
                                       self.value);
                   })
      .def_prop_ro("hash", [](const BlockHandle& self) {
        const auto* block = std::get_if<Block>(&self.value);
        return block ? std::optional(static_cast<std::uint64_t>(block->hash())) : std::nullopt;
      });

  nb::class_<Manager>(module, "Manager")
      .def("__init__", make_manager, "tiers"_a, "block_size"_a, "device_blocks"_a, "disk_filter"_a, "events"_a.none())
      .def("open", open_slot, "prompt"_a, "lora_name"_a.none(), "cache_salt"_a.none(), "priority"_a)
      .def("allocate", allocate, "tier"_a, "count"_a, "timeout"_a)
      .def("register", register_block, "block"_a, "parent"_a.none(), "local_hash"_a, "priority"_a)
      .def(
          "match",
          [](const Manager& self, const Integers& local_hashes, Tier tier) {
            const auto chain = to_hashes<LocalHash>(local_hashes);
            return handles_of(self.call([&](BlockManager& manager) { return manager.match(chain, tier); }));
          },
          "local_hashes"_a, "tier"_a)
      .def(
          "drain",
          [](const Manager& self, double timeout) {
            return on_manager<&BlockManager::drain>(self, to_duration(timeout));
          },
          "timeout"_a)
      .def("peer_address", [](const Manager& self) { return self.share()->peer_info().address; })
      .def(
          "fetch",
          [](const Manager& self, const Integers& local_hashes, const std::vector<std::string>& sources,
             double timeout) {
            on_manager<&BlockManager::fetch>(
                self, FetchOrder{to_hashes<LocalHash>(local_hashes), sources, to_duration(timeout)}, nullptr);
          },
          "local_hashes"_a, "sources"_a, "timeout"_a)
      .def("reset", on_manager<&BlockManager::reset>)
      .def("stats", on_manager<&BlockManager::stats, Tier>, "tier"_a)
      .def("metrics", on_manager<&BlockManager::metrics>)
      .def("close", [](Manager& self) { self.close(); });
}

}  // namespace kvatlas::python
