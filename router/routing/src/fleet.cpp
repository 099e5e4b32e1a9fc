#include "routing/fleet.hpp"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <unordered_set>
#include <utility>

namespace kvatlas {
namespace {

/// A frozen engine stops its heartbeats and its answers together, long before three checks have timed out. This is
/// short enough to show that by the time that it is silent, and longer than SGLang takes for a check when it is idle.
constexpr Duration check_overdue_after = std::chrono::seconds(2);

template <typename Integer>
bool round_trips(std::string_view text) {
  Integer value{};
  std::from_chars(text.data(), text.data() + text.size(), value);
  return std::to_string(value) == text;
}

std::optional<Url> parse_if_valid(const std::string& url) {
  if (url.empty()) return std::nullopt;
  try {
    Url address = Url::parse(url);
    // OpenAI's clients take a base URL that ends in /v1, and the paths that are added here bring their own.
    if (address.path.ends_with("/v1")) address.path.resize(address.path.rfind('/'));
    return address;
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

/// Sets checks_ignored if most of the pool's servers accept connections and yet fail their checks. A lone server that
/// answers with an error is believed, since there is nothing to compare it with.
void doubt_checks(FleetPool& pool) {
  const auto may_still_serve = [&](const FleetSource& source) {
    if (source.stalled || source.ejected_for) return false;
    return source.health == Health::unresponsive || (source.health == Health::failing && pool.by_server.size() > 1);
  };
  const auto doubted =
      std::ranges::count_if(pool.by_server, [&](const FleetSource* source) { return may_still_serve(*source); });
  if (2 * static_cast<std::size_t>(doubted) <= pool.by_server.size()) return;
  for (FleetSource& source : pool.sources) source.checks_ignored = may_still_serve(source);
}

}  // namespace

NameSet FleetSource::adapters() const {
  NameSet names = models ? models->adapters : NameSet();
  if (listed_adapters) names.insert(listed_adapters->begin(), listed_adapters->end());
  return names;
}

Time FleetSource::last_progress() const {
  return std::max(server ? server->last_output.load() : Time(), cache->status().last_event.value_or(Time()));
}

bool FleetSource::answers(Time now) const {
  return server && health != Health::unchecked && !unhealthy() && server->unanswered_for(now) < check_overdue_after;
}

bool FleetSource::outlives_feed(Duration patience, Time now) const {
  // An engine of another model has taken over the address.
  if (!server || (engine->checks_model_name && serves_other_model())) return false;
  if (server->unanswered_for(now) >= patience) return false;
  if (!cache->status().said_goodbye) return true;
  // An engine's own goodbye is final. A relay's leaves it to the health checks.
  const bool is_up = health == Health::passing || health == Health::asleep || checks_ignored;
  return is_up && !cache->info().in_engine;
}

bool is_canonical_integer(std::string_view id) {
  return round_trips<std::uint64_t>(id) || round_trips<std::int64_t>(id);
}

const FleetPool* FleetView::pool(std::string_view model, std::string_view routing_group) const {
  const auto group = groups.find(routing_group);
  if (group == groups.end()) return nullptr;
  const auto found = group->second.find(model);
  return found == group->second.end() ? nullptr : found->second.get();
}

const FleetSource* FleetView::find(const SourceKey& key) const {
  const auto found = std::ranges::lower_bound(sources, key, {}, &FleetSource::key);
  return found != sources.end() && (*found)->key() == key ? *found : nullptr;
}

std::shared_ptr<const FleetView> Fleet::view() const {
  {
    const std::shared_lock lock(mutex_);
    if (is_current()) return view_;
  }
  const std::lock_guard lock(mutex_);
  if (!is_current()) rebuild();
  return view_;
}

void Fleet::rebuild() const {
  // Read first: a change during the rebuild then leads to another.
  const std::uint64_t version_before = std::exchange(view_version_, catalog_.version());
  const auto view = std::make_shared<FleetView>();
  bool servers_moved = view_version_ != version_before;
  const SourceKey* previous = nullptr;
  const auto caches = catalog_.sources();
  for (const auto& cache : caches) {
    const SourceKey& key = cache->key();
    if (previous != nullptr && previous->model == key.model && previous->routing_group == key.routing_group) continue;
    previous = &key;
    const auto index = catalog_.pool(key.model, key.routing_group);
    if (!index) continue;
    const FleetPool* old = view_ ? view_->pool(key.model, key.routing_group) : nullptr;
    const bool same = old != nullptr && old->index == index && !stale_pools_.contains({key.model, key.routing_group});
    auto& pool = view->groups[key.routing_group][key.model];
    pool = same ? view_->groups.at(key.routing_group).at(key.model) : build_pool(index);
    view->sources.insert(view->sources.end(), pool->by_key.begin(), pool->by_key.end());
    servers_moved = servers_moved || old == nullptr ||
                    !std::ranges::equal(old->sources, pool->sources, {}, &FleetSource::server, &FleetSource::server);
  }
  if (servers_moved) review_servers(*view);
  stale_pools_.clear();
  view_ = view;
}

/// Works out which ranks are behind each server, and forgets the servers that have none.
void Fleet::review_servers(const FleetView& view) const {
  std::unordered_map<const Server*, std::pair<std::uint32_t, std::uint32_t>> ranks;
  for (const FleetSource* source : view.sources) {
    const std::uint32_t rank = source->key().dp_rank;
    auto& [lowest, highest] = ranks.try_emplace(source->server.get(), rank, rank).first->second;
    lowest = std::min(lowest, rank);
    highest = std::max(highest, rank);
  }
  std::erase_if(servers_, [&](const auto& entry) { return !ranks.contains(entry.second.server.get()); });
  for (const auto& [name, entry] : servers_) {
    const auto [lowest, highest] = ranks.at(entry.server.get());
    // The engine's numbering does not change when the relay of its first rank is away.
    entry.server->first_rank = std::min(entry.server->first_rank.load(), lowest);
    entry.server->has_several_ranks = lowest != highest;
  }
}

std::shared_ptr<const FleetPool> Fleet::build_pool(std::shared_ptr<const Pool> index) const {
  const auto pool = std::make_shared<FleetPool>(std::move(index));
  for (const auto& cache : pool->index->sources()) pool->sources.push_back(describe(cache));
  std::unordered_set<const Server*> seen{nullptr};
  for (const FleetSource& source : pool->sources) {
    pool->by_key.push_back(&source);
    pool->has_roles |= source.role != Role::both;
    if (seen.insert(source.server.get()).second) pool->by_server.push_back(&source);
  }
  std::ranges::sort(pool->by_key, {}, &FleetSource::key);
  doubt_checks(*pool);
  return pool;
}

const Listing* Fleet::find_listing(const SourceKey& key) const {
  auto found = listings_.find(key);
  if (found == listings_.end()) found = listings_.lower_bound({key.model, key.routing_group, key.worker, 0});
  if (found == listings_.end()) return nullptr;
  const SourceKey& listed = found->first;
  const bool same =
      listed.model == key.model && listed.routing_group == key.routing_group && listed.worker == key.worker;
  return same ? &found->second : nullptr;
}

FleetSource Fleet::describe(const std::shared_ptr<CatalogSource>& cache) const {
  const Listing* listing = find_listing(cache->key());
  const SourceInfo info = cache->info();
  FleetSource source;
  source.cache = cache;
  source.url = bracket_ipv6(listing != nullptr && !listing->url.empty() ? listing->url : info.url);
  if (auto address = parse_if_valid(source.url)) {
    ServerEntry& entry = servers_[address->origin + address->path];
    if (!entry.server) {
      entry.status.endpoint = address->address.numeric_text();
      entry.server = std::make_shared<Server>(std::move(*address));
    }
    entry.pools.emplace(source.key().model, source.key().routing_group);
    entry.newest = std::max(entry.newest, source.id());
    static_cast<ServerStatus&>(source) = entry.status;
    if (source.id() > entry.checked_up_to) source.health = Health::unchecked;
    source.server = entry.server;
    source.awaits_check = source.health == Health::unchecked && listing == nullptr && !info.in_engine;
  }
  source.engine = source.models ? description_of_owner(source.models->owner) : nullptr;
  if (source.engine == nullptr)
    source.engine = &description_of(listing != nullptr ? listing->engine : EngineKind::vllm);
  source.integer_id = listing != nullptr ? listing->integer_id : is_canonical_integer(source.key().worker);
  if (listing != nullptr) {
    source.listed_adapters = listing->adapters;
    source.role = listing->role;
    source.readiness = listing->readiness;
    source.bootstrap_port = listing->bootstrap_port;
  }
  source.has_peers = !info.peer.address.empty();
  source.feed_cut = cut_feeds_.contains(source.id());
  if (const auto mark = marks_.find(source.key()); mark != marks_.end()) source.drain = mark->second;
  return source;
}

void Fleet::update(const Server& server, const std::function<void(ServerStatus&)>& change) {
  const std::lock_guard lock(mutex_);
  const auto found = servers_.find(server.name);
  if (found == servers_.end() || found->second.server.get() != &server) return;
  ServerEntry& entry = found->second;
  const ServerStatus before = entry.status;
  change(entry.status);
  if (entry.status != before) stale_pools_.insert(entry.pools.begin(), entry.pools.end());
}

void Fleet::set_health(const Server& server, Health health, const std::string& error) {
  update(server, [&](ServerStatus& status) {
    status.health = health;
    status.health_error = error;
    ServerEntry& entry = servers_.at(server.name);
    if (std::exchange(entry.checked_up_to, entry.newest) != entry.newest)
      stale_pools_.insert(entry.pools.begin(), entry.pools.end());
  });
}

void Fleet::list(const SourceKey& key, Listing listing) {
  const std::lock_guard lock(mutex_);
  listings_[key] = std::move(listing);
  invalidate(key);
}

void Fleet::unlist(const SourceKey& key) {
  const std::lock_guard lock(mutex_);
  if (listings_.erase(key) > 0) invalidate(key);
}

void Fleet::mark(const SourceKey& key, DrainMark mark) {
  const std::lock_guard lock(mutex_);
  // Other replicas may name any number of keys that have no source here.
  if (marks_.size() >= catalog_.limits().max_sources && !marks_.contains(key) && !catalog_.find(key)) return;
  DrainMark& present = marks_[key];
  if (mark.stamp <= present.stamp) return;
  present = mark;
  invalidate(key);
}

void Fleet::unmark(const SourceKey& key) {
  const std::lock_guard lock(mutex_);
  if (marks_.erase(key) > 0) invalidate(key);
}

std::map<SourceKey, DrainMark> Fleet::marks() const {
  const std::shared_lock lock(mutex_);
  return marks_;
}

void Fleet::set_cut_feeds(std::set<SourceId> sources) {
  const std::lock_guard lock(mutex_);
  if (sources == cut_feeds_ || !view_) return;
  for (const FleetSource* source : view_->sources) {
    if (source->feed_cut != sources.contains(source->id())) invalidate(source->key());
  }
  cut_feeds_ = std::move(sources);
}

}  // namespace kvatlas
