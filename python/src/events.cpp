#include <fmt/core.h>
#include <kvatlas/events/resume_point.hpp>
#include <kvatlas/transport/publisher.hpp>

#include "nats.hpp"

namespace kvatlas::python {
namespace {

using Parent = std::optional<Integer>;

std::optional<BlockName> to_parent(const Parent& parent) {
  return parent ? std::optional(BlockName{to_hash(*parent)}) : std::nullopt;
}

void stored(const Sink& self, const Integers& names, const Integers& local_hashes, const Parent& parent, Tier tier) {
  const auto named = to_hashes<BlockName>(names);
  const auto locals = to_hashes<LocalHash>(local_hashes);
  if (named.size() != locals.size()) {
    throw std::invalid_argument(fmt::format("there are {} names for {} local hashes", named.size(), locals.size()));
  }
  std::vector<StoredBlock> blocks;
  for (std::size_t i = 0; i < named.size(); ++i) blocks.push_back({named[i], locals[i]});
  self.call([&, after = to_parent(parent)](EventSink& sink) { sink.stored(tier, after, blocks); });
}

std::vector<std::uint64_t> stored_tokens(const Sink& self, const Integers& integers, const Parent& parent, Tier tier,
                                         const Text& lora_name, const Text& cache_salt) {
  const Tokens tokens(integers);
  return self.call([&, after = to_parent(parent)](EventSink& sink) {
    const auto locals = local_hashes(tokens.span(), self.block_size, to_seed(lora_name, cache_salt));
    const auto hashes =
        sequence_hashes(locals, after ? std::optional(static_cast<SequenceHash>(*after)) : std::nullopt);
    std::vector<StoredBlock> blocks;
    for (std::size_t i = 0; i < locals.size(); ++i) blocks.push_back({name_of(hashes[i]), locals[i]});
    if (!blocks.empty()) sink.stored(tier, after, blocks);
    return to_numbers(hashes);
  });
}

std::uint64_t stored_resume_point(const Sink& self, const Integer& name, Tier tier) {
  const BlockName block{to_hash(name)};
  const StoredBlock point = resume_point_after(block);
  self.call([&](EventSink& sink) { sink.stored(tier, block, {&point, 1}); });
  return static_cast<std::uint64_t>(point.name);
}

template <auto method>
void with_names(const Sink& self, const Integers& names, Tier tier) {
  self.call([named = to_hashes<BlockName>(names), tier](EventSink& sink) { (sink.*method)(tier, named); });
}

struct PythonPublisher : Sink {
  PythonPublisher(const std::optional<Nats>& nats, std::int64_t block_size, const Text& model, const Text& worker,
                  const Text& routing_group, std::optional<std::uint32_t> dp_rank, const Text& url,
                  std::uint64_t device_blocks, std::uint64_t host_blocks, std::uint64_t disk_blocks, bool count_copies,
                  bool needs_resume_points)
      : Sink(make_released<Publisher>([&] {
               auto options = PublisherOptions::from_environment();
               if (nats) options.nats = to_nats_options(*nats);
               SourceKey& source = options.source;
               source = {model.value_or(source.model), routing_group.value_or(source.routing_group),
                         worker.value_or(source.worker), dp_rank.value_or(source.dp_rank)};
               options.info.block_size = to_block_size(block_size);
               options.info.url = url.value_or(options.info.url);
               options.info.capacity_blocks = {device_blocks, host_blocks, disk_blocks};
               options.info.needs_resume_points.fill(needs_resume_points);
               options.count_copies = count_copies;
               return options;
             }()),
             to_block_size(block_size)) {
    needs_threads();
  }

  template <typename Action>
  auto publish(Action action) const {
    return call([&](EventSink& sink) { return action(static_cast<Publisher&>(sink)); });
  }
};

void bind_nats_options(nb::module_& module) {
  nb::class_<NatsOptions>(module, "NatsOptions", "How to reach a NATS server or cluster.")
      .def(nb::init<std::string, std::string, std::string, std::string, std::string, std::string, std::string,
                    std::string, std::string>(),
           "url"_a, nb::kw_only(), "namespace"_a = "default", "token"_a = "", "user"_a = "", "password"_a = "",
           "credentials_file"_a = "", "tls_ca_file"_a = "", "tls_cert_file"_a = "", "tls_key_file"_a = "");
}

void bind_publisher(nb::module_& module) {
  nb::class_<PublisherStats>(module, "PublisherStats")
      .def_ro("connected", &PublisherStats::connected)
      .def_ro("messages_sent", &PublisherStats::messages_sent)
      .def_ro("messages_dropped", &PublisherStats::messages_dropped)
      .def_ro("snapshots_served", &PublisherStats::snapshots_served)
      .def_ro("blocks", &PublisherStats::blocks)
      .def_ro("orphan_blocks", &PublisherStats::orphan_blocks)
      .def("__repr__", repr_of_record);

  using Self = PythonPublisher;
  nb::class_<Self, Sink> type(module, "Publisher", "Announces one cache's blocks on NATS, without waiting for it.");
  type.def(nb::init<const std::optional<Nats>&, std::int64_t, const Text&, const Text&, const Text&,
                    std::optional<std::uint32_t>, const Text&, std::uint64_t, std::uint64_t, std::uint64_t, bool,
                    bool>(),
           "nats"_a = nb::none(), nb::kw_only(), "block_size"_a, "model"_a = nb::none(), "worker"_a = nb::none(),
           "routing_group"_a = nb::none(), "dp_rank"_a = nb::none(), "url"_a = nb::none(), "device_blocks"_a = 0,
           "host_blocks"_a = 0, "disk_blocks"_a = 0, "count_copies"_a = false, "needs_resume_points"_a = false,
           "An argument that is None comes from its KVATLAS_* environment variable.")
      .def(
          "set_load",
          [](const Self& self, std::uint32_t running, std::uint32_t waiting) {
            self.publish([=](Publisher& publisher) { publisher.set_load(running, waiting); });
          },
          "running_requests"_a, "waiting_requests"_a, "Goes out with the next heartbeat.")
      .def(
          "set_rates",
          [](const Self& self, float prefill, float host, float disk) {
            self.publish([=](Publisher& publisher) { publisher.set_rates({prefill, host, disk}); });
          },
          nb::kw_only(), "prefill"_a = 0.0, "host"_a = 0.0, "disk"_a = 0.0,
          "Announces how many tokens a second the worker computes, and loads from each lower tier; 0 if unknown.")
      .def(
          "flush",
          [](const Self& self, double timeout) {
            const auto while_waiting = on_main_thread() ? run_signal_handlers : nullptr;
            return self.publish(
                [=](Publisher& publisher) { return publisher.flush(to_duration(timeout), while_waiting); });
          },
          "timeout"_a = 10.0, "Waits until the broker has every earlier event. False if it had not in time.")
      .def("stats",
           [](const Self& self) { return self.publish([](Publisher& publisher) { return publisher.stats(); }); });
  make_closable(type, "Sends what is queued and a goodbye, once no BlockManager uses it.");
}

}  // namespace

NatsOptions to_nats_options(const Nats& nats) {
  if (const auto* options = std::get_if<NatsOptions>(&nats)) return *options;
  auto options = NatsOptions::from_environment();
  options.url = std::get<std::string>(nats);
  return options;
}

void bind_events(nb::module_& module) {
  nb::enum_<Tier>(module, "Tier").value("DEVICE", Tier::device).value("HOST", Tier::host).value("DISK", Tier::disk);

  nb::class_<Sink>(module, "EventSink", "Receives the changes of one cache, in the order in which they happened.")
      .def("stored_tokens", stored_tokens, "tokens"_a, "parent"_a = nb::none(), nb::kw_only(), "tier"_a = Tier::device,
           "lora_name"_a = nb::none(), "cache_salt"_a = nb::none(),
           "Announces the whole blocks of `tokens`, which follow the block named `parent`. Returns their names.")
      .def("stored", stored, "names"_a, "local_hashes"_a, "parent"_a = nb::none(), nb::kw_only(),
           "tier"_a = Tier::device, "Announces one chain of blocks under the engine's own 64-bit names.")
      .def("stored_by_name", with_names<&EventSink::stored_by_name>, "names"_a, nb::kw_only(), "tier"_a,
           "Says that blocks which another tier holds have entered `tier`.")
      .def("stored_resume_point", stored_resume_point, "name"_a, nb::kw_only(), "tier"_a = Tier::device,
           "Says that a hybrid model can continue from the end of this block. Returns a name for removed().")
      .def("removed", with_names<&EventSink::removed>, "names"_a, nb::kw_only(), "tier"_a = Tier::device,
           "Says that blocks have left `tier`.")
      .def(
          "cleared", [](const Sink& self) { self.call([](EventSink& sink) { sink.cleared(); }); },
          "Says that every tier is empty.");
  bind_nats_options(module);
  bind_publisher(module);
}

}  // namespace kvatlas::python
