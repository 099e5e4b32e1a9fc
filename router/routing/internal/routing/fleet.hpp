// The fleet: the catalog's sources as places to send requests to, with their URLs, health, adapters and drain marks.
//
// Every method is thread-safe. Readers get an immutable view, which is rebuilt only after something has changed.
#pragma once

#include <set>
#include <shared_mutex>

#include "base/address.hpp"
#include "events/engine/engine_description.hpp"
#include "indexer/catalog.hpp"

namespace kvatlas {

enum class Health : std::uint8_t {
  unchecked,
  passing,
  /// It refuses connections or answers with an error. It may still be finishing its requests.
  failing,
  /// It does not answer at all, so its requests are probably stuck.
  unresponsive,
};

/// The latest order to drain a source or to stop draining it. Among replicas the larger stamp wins.
struct DrainMark {
  bool drained = false;
  std::uint64_t stamp = 0;

  friend bool operator==(const DrainMark&, const DrainMark&) = default;
};

/// What an operator registered for a source, as opposed to what the source announces about itself.
struct Listing {
  bool integer_id = false;
  EngineKind engine = EngineKind::vllm;
  /// Wins over the source's own, unless it is empty.
  std::string url;
  /// Adapters that it serves, beside those that its engine lists.
  std::optional<std::vector<std::string>> adapters;
};

/// One rank of a worker, with all that routing knows about it.
struct FleetSource {
  /// What the index knows of its blocks.
  std::shared_ptr<CatalogSource> cache;
  const EngineDescription* engine = nullptr;
  /// Whether replies show its worker's id as an integer.
  bool integer_id = false;
  /// As it was given; empty if there is none.
  std::string url;
  /// Set if the URL is a valid one.
  std::optional<Url> address;
  Health health = Health::unchecked;
  std::string health_error;
  /// It was announced by a relay, whose heartbeat says nothing of the engine, and no check has passed yet.
  bool awaits_check = false;
  DrainMark drain;
  /// Its events are known not to arrive, so the index may be out of date about it.
  bool feed_cut = false;
  /// Unset while nobody has listed them.
  std::optional<std::set<std::string, std::less<>>> adapters;

  SourceId id() const { return cache->id(); }
  const SourceKey& key() const { return cache->key(); }
  bool unhealthy() const { return health == Health::failing || health == Health::unresponsive; }
  /// Whether it may get requests, silence aside.
  bool in_service() const { return !unhealthy() && !awaits_check && !drain.drained; }
};

/// The sources of one model and routing group.
struct FleetPool {
  std::shared_ptr<const Pool> index;
  /// In the order of index->sources().
  std::vector<FleetSource> sources;
  /// Every adapter that some source lists.
  std::set<std::string, std::less<>> adapters;
};

struct FleetView {
  /// By routing group, then by model.
  std::map<std::string, std::map<std::string, FleetPool, std::less<>>, std::less<>> groups;
  /// Every source, in the order of the keys.
  std::vector<const FleetSource*> sources;

  /// Null if there is none.
  const FleetPool* pool(std::string_view model, std::string_view routing_group) const;
};

/// Whether `id` is an integer of up to 64 bits, written in the one way that JSON allows.
bool is_canonical_integer(std::string_view id);

class Fleet {
 public:
  /// The catalog must outlive it.
  explicit Fleet(Catalog& catalog) : catalog_(catalog) {}

  /// Never null. It shows every change that was made before the call.
  std::shared_ptr<const FleetView> view() const;

  /// The outcome of a check of FleetSource::url, or of a request that could not connect. Report every check, changed or
  /// not: a source that is new at a URL counts as unchecked until the next one.
  void set_health(const std::string& url, Health health, const std::string& error = {});
  /// The adapters that the engine at FleetSource::url lists.
  void set_adapters(const std::string& url, std::vector<std::string> names);

  /// A listing holds for whichever source has the key, now or later, and for ranks of its worker that have none.
  void list(const SourceKey& key, Listing listing);
  void unlist(const SourceKey& key);

  /// Does nothing unless the stamp is larger than that of the key's present mark. A mark holds for whichever source has
  /// the key, now or later.
  void mark(const SourceKey& key, DrainMark mark);
  /// Forgets the mark of a key that has no source.
  void unmark(const SourceKey& key);
  std::map<SourceKey, DrainMark> marks() const;
  /// Replaces the set of sources with FleetSource::feed_cut.
  void set_cut_feeds(std::set<SourceId> sources);

  const Catalog& catalog() const { return catalog_; }

 private:
  struct Engine {
    Health health = Health::unchecked;
    std::string error;
    std::optional<std::vector<std::string>> adapters;
    /// The newest source that uses its URL, now and at the last check. Addresses are reused, so that check says
    /// nothing of later sources.
    SourceId newest{};
    SourceId checked_up_to{};
  };

  void rebuild() const;
  const Listing* find_listing(const SourceKey& key) const;
  FleetSource describe(const std::shared_ptr<CatalogSource>& source) const;

  Catalog& catalog_;
  mutable std::shared_mutex mutex_;
  std::map<SourceKey, Listing> listings_;
  std::set<SourceId> cut_feeds_;
  std::map<SourceKey, DrainMark> marks_;
  // Rebuilding drops the entries that no source needs any more.
  mutable std::map<std::string, Engine> engines_;
  /// Null after a change here.
  mutable std::shared_ptr<const FleetView> view_;
  mutable std::uint64_t view_version_ = 0;
};

}  // namespace kvatlas
