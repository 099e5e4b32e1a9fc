#include <algorithm>

#include "feeds/nats_feed.hpp"
#include "indexer/catalog.hpp"
#include "nats.hpp"

namespace kvatlas::python {
namespace {

struct Sources {
  explicit Sources(const std::optional<NatsOptions>& nats) {
    if (nats) feed = open_nats_feed(*catalog, *nats);
  }

  std::shared_ptr<Catalog> catalog = std::make_shared<Catalog>();
  std::unique_ptr<Feed> feed;
};

using PythonIndex = Held<Sources>;

/// A source whose events come from Python.
class LocalSource final : public EventSink {
 public:
  LocalSource(std::shared_ptr<Catalog> catalog, std::shared_ptr<CatalogSource> source)
      : catalog_(std::move(catalog)), source_(std::move(source)) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    apply(&EventSink::stored, tier, parent, blocks);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    apply(&EventSink::stored_by_name, tier, names);
  }
  void removed(Tier tier, std::span<const BlockName> names) override { apply(&EventSink::removed, tier, names); }
  void cleared() override { source_->clear(); }

 private:
  template <typename Event, typename... Args>
  void apply(Event event, Args... args) {
    EventBatch batch;
    (batch.*event)(args...);
    source_->apply(batch);
  }

  std::shared_ptr<Catalog> catalog_;  // it must outlive its sources
  std::shared_ptr<CatalogSource> source_;
};

struct PythonMatch {
  std::string worker;
  std::uint32_t dp_rank;
  std::string url;
  std::string state;
  std::uint64_t device;
  std::uint64_t host;
  std::uint64_t disk;
};

template <typename Lookup>
std::vector<PythonMatch> matches_in(const PythonIndex& self, const std::string& model, const std::string& routing_group,
                                    Lookup lookup) {
  return self.call([&](const Sources& sources) {
    std::vector<PythonMatch> matches;
    const auto pool = sources.catalog->pool(model, routing_group);
    if (!pool) return matches;
    for (const Overlap& overlap : lookup(*pool)) {
      const CatalogSource& source = *overlap.source;
      const std::uint64_t tokens = overlap.block_size;
      matches.push_back({source.key().worker, source.key().dp_rank, source.info().url,
                         std::string(to_string(source.vitals().state)), overlap.device * tokens, overlap.host * tokens,
                         overlap.disk * tokens});
    }
    std::ranges::stable_sort(matches, std::greater(),
                             [](const PythonMatch& match) { return std::array{match.disk, match.host, match.device}; });
    return matches;
  });
}

std::vector<PythonMatch> match(const PythonIndex& self, const std::string& model, const Integers& integers,
                               const Text& lora_name, const Text& cache_salt, const std::string& routing_group) {
  const Tokens tokens(integers);
  return matches_in(self, model, routing_group,
                    [&](const Pool& pool) { return pool.match(tokens.span(), to_seed(lora_name, cache_salt)); });
}

std::vector<PythonMatch> match_hashes(const PythonIndex& self, const std::string& model, const Integers& local_hashes,
                                      const std::string& routing_group) {
  const auto hashes = to_hashes<LocalHash>(local_hashes);
  return matches_in(self, model, routing_group, [&](const Pool& pool) { return pool.match(hashes); });
}

Sink add_source(const PythonIndex& self, const std::string& model, const std::string& worker, std::int64_t block_size,
                std::uint32_t dp_rank, const std::string& routing_group, const std::string& url, bool count_copies,
                bool hybrid) {
  const SourceInfo info{
      .block_size = to_block_size(block_size), .url = url, .needs_resume_points = {hybrid, hybrid, hybrid}};
  validate(info);
  auto sink = self.call([&](const Sources& sources) {
    auto source = sources.catalog->open({model, routing_group, worker, dp_rank}, FeedKind::log, count_copies);
    source->set_info(info);
    return std::make_shared<LocalSource>(sources.catalog, std::move(source));
  });
  return {std::move(sink), info.block_size};
}

bool remove_source(const PythonIndex& self, const std::string& model, const std::string& worker, std::uint32_t dp_rank,
                   const std::string& routing_group) {
  return self.call([&](const Sources& sources) {
    const auto source = sources.catalog->find({model, routing_group, worker, dp_rank});
    if (!source) return false;
    source->feed() == FeedKind::nats ? sources.feed->remove(source->key()) : sources.catalog->close(*source);
    return true;
  });
}

}  // namespace

void bind_index(nb::module_& module) {
  nb::class_<PythonMatch>(module, "Match", "A source's longest unbroken prefix of a prompt.")
      .def_ro("worker", &PythonMatch::worker)
      .def_ro("dp_rank", &PythonMatch::dp_rank)
      .def_ro("url", &PythonMatch::url, "Where its requests go; empty if it has not said.")
      .def_ro("state", &PythonMatch::state, "exact, recovering, partial or trimmed.")
      .def_ro("device", &PythonMatch::device, "The tokens on the device.")
      .def_ro("host", &PythonMatch::host, "The same, continued through host memory.")
      .def_ro("disk", &PythonMatch::disk, "The same, continued through host memory or disk.")
      .def("__repr__", [](const PythonMatch& match) {
        return nb::str("Match(worker={!r}, dp_rank={}, device={}, host={}, disk={})")
            .format(match.worker, match.dp_rank, match.device, match.host, match.disk);
      });

  nb::class_<PythonIndex> type(module, "Index", "Which sources hold which prefixes. Every method is thread-safe.");
  type.def(
          "__init__",
          [](PythonIndex* self, const std::optional<Nats>& nats) {
            new (self) PythonIndex(make_released<Sources>(nats ? std::optional(to_nats_options(*nats)) : std::nullopt));
            self->needs_threads(nats.has_value());
          },
          "nats"_a = nb::none(), "With a broker, it finds the publishers there and keeps in step with them.")
      .def("match", match, "model"_a, "tokens"_a, nb::kw_only(), "lora_name"_a = nb::none(),
           "cache_salt"_a = nb::none(), "routing_group"_a = "default",
           "Every source that holds at least the first block, the longest prefix first.")
      .def("match_hashes", match_hashes, "model"_a, "local_hashes"_a, nb::kw_only(), "routing_group"_a = "default",
           "The same, from local hashes.")
      .def("add_source", add_source, "model"_a, "worker"_a, nb::kw_only(), "block_size"_a, "dp_rank"_a = 0,
           "routing_group"_a = "default", "url"_a = "", "count_copies"_a = false, "needs_resume_points"_a = false,
           "Adds an empty source for the caller to feed, in place of any that had the same name.")
      .def("remove_source", remove_source, "model"_a, "worker"_a, nb::kw_only(), "dp_rank"_a = 0,
           "routing_group"_a = "default", "Drops a source and its blocks. False if there was none.")
      .def_prop_ro(
          "ready",
          [](const PythonIndex& self) {
            return self.call(
                [](const Sources& sources) { return !sources.feed || sources.feed->status().first_sync_done; });
          },
          "False until it has caught up with the publishers that were there when it connected.");
  make_closable(type, "Disconnects from the broker.");
}

}  // namespace kvatlas::python
