// The fleet: the catalog's sources as places to send requests to, with their URLs, health, adapters and drain marks.
//
// Every method is thread-safe. Readers get an immutable view, in which only the pools that have changed are rebuilt.
#pragma once

#include <set>
#include <shared_mutex>

#include "events/engine/engine_description.hpp"
#include "indexer/catalog.hpp"
#include "routing/readiness.hpp"
#include "routing/role.hpp"
#include "routing/server.hpp"

namespace kvatlas {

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
  /// Adapters that it serves, beside those that its engine lists. Null if none were given.
  std::shared_ptr<const NameSet> adapters;
  Role role = Role::both;
  std::uint16_t bootstrap_port = default_bootstrap_port;
  Readiness readiness = Readiness::ready;
};

/// One rank of a worker, with all that routing knows about it and its server.
struct FleetSource : ServerStatus {
  /// What the index knows of its blocks.
  std::shared_ptr<CatalogSource> cache;
  const EngineDescription* engine = nullptr;
  /// Whether replies show its worker's id as an integer.
  bool integer_id = false;
  /// As it was given; empty if there is none.
  std::string url;
  /// Null unless the URL is a valid one.
  std::shared_ptr<Server> server;
  /// It was announced by a relay, whose heartbeat says nothing of the engine, and no check has passed yet.
  bool awaits_check = false;
  /// It fails its health checks, but so do most of its pool, so the checks are more likely at fault.
  bool checks_ignored = false;
  DrainMark drain;
  Readiness readiness = Readiness::ready;
  /// Its events are known not to arrive, so the index may be out of date about it.
  bool feed_cut = false;
  std::shared_ptr<const NameSet> listed_adapters;
  Role role = Role::both;
  std::uint16_t bootstrap_port = default_bootstrap_port;
  /// It announces an address at which peers can fetch its blocks.
  bool has_peers = false;

  SourceId id() const { return cache->id(); }
  const SourceKey& key() const { return cache->key(); }
  bool unhealthy() const { return health != Health::unchecked && health != Health::passing && !checks_ignored; }
  /// Whether it may get requests, silence aside.
  bool in_service() const {
    return !unhealthy() && !awaits_check && !drain.drained && readiness == Readiness::ready && !ejected_for;
  }
  /// It is being emptied, so that it can be stopped.
  bool is_leaving() const { return drain.drained || readiness == Readiness::terminating; }
  /// It refuses any prompt that does not come with a partner of the other role.
  bool needs_partner() const { return role != Role::both && engine->pairing == Pairing::at_once; }
  /// Whether its server shows right now that it is up. A silent source gets requests only while this holds.
  bool answers(Time now) const;
  /// Whether it should stay in the fleet although its events have ended. If they ended without a goodbye, its server
  /// may be down for as long as `patience`.
  bool outlives_feed(Duration patience, Time now) const;

  /// Its server lists models, and the source's own is not among them.
  bool serves_other_model() const { return models && !models->names.contains(key().model); }
  bool knows_adapters() const { return listed_adapters || models; }
  bool has_adapter(std::string_view name) const {
    return (listed_adapters && listed_adapters->contains(name)) || (models && models->adapters.contains(name));
  }
  NameSet adapters() const;

  /// When it last showed that it computes, by a reply or by an event.
  Time last_progress() const;
};

/// The sources of one model and routing group.
struct FleetPool {
  std::shared_ptr<const Pool> index;
  /// In the order of index->sources().
  std::vector<FleetSource> sources;
  /// The same in the order of their keys.
  std::vector<const FleetSource*> by_key;
  /// One source for each server.
  std::vector<const FleetSource*> by_server;
  /// Some of them only prefill or only decode.
  bool has_roles = false;
};

struct FleetView {
  /// By routing group, then by model.
  std::map<std::string, std::map<std::string, std::shared_ptr<const FleetPool>, std::less<>>, std::less<>> groups;
  /// Every source, in the order of the keys.
  std::vector<const FleetSource*> sources;

  /// Both return null if there is none.
  const FleetPool* pool(std::string_view model, std::string_view routing_group) const;
  const FleetSource* find(const SourceKey& key) const;
};

/// Whether `id` is an integer of up to 64 bits, written in the one way that JSON allows.
bool is_canonical_integer(std::string_view id);

class Fleet {
 public:
  /// The catalog must outlive it.
  explicit Fleet(Catalog& catalog) : catalog_(catalog) {}

  /// Never null. It shows every change that was made before the call.
  std::shared_ptr<const FleetView> view() const;

  /// Changes a server's status. It does nothing if no source uses the server any more.
  void update(const Server& server, const std::function<void(ServerStatus&)>& change);
  /// Call it after every check, whether or not the health has changed. Addresses are reused, so a source that is new at
  /// a URL counts as unchecked until then.
  void set_health(const Server& server, Health health, const std::string& error = {});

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
  /// A model and a routing group.
  using PoolKey = std::pair<std::string, std::string>;

  struct ServerEntry {
    std::shared_ptr<Server> server;
    ServerStatus status;
    /// The newest source that uses it, now and at the last check.
    SourceId newest{};
    SourceId checked_up_to{};
    std::set<PoolKey> pools;
  };

  bool is_current() const { return view_ && stale_pools_.empty() && view_version_ == catalog_.version(); }
  void invalidate(const SourceKey& key) { stale_pools_.emplace(key.model, key.routing_group); }
  void rebuild() const;
  void review_servers(const FleetView& view) const;
  std::shared_ptr<const FleetPool> build_pool(std::shared_ptr<const Pool> index) const;
  const Listing* find_listing(const SourceKey& key) const;
  FleetSource describe(const std::shared_ptr<CatalogSource>& cache) const;

  Catalog& catalog_;
  mutable std::shared_mutex mutex_;
  std::map<SourceKey, Listing> listings_;
  std::map<SourceKey, DrainMark> marks_;
  std::set<SourceId> cut_feeds_;
  /// By Server::name. Rebuilding drops those that no source uses any more.
  mutable std::map<std::string, ServerEntry> servers_;
  mutable std::set<PoolKey> stale_pools_;
  mutable std::shared_ptr<const FleetView> view_;
  mutable std::uint64_t view_version_ = 0;
};

}  // namespace kvatlas
