#include "routing/fleet.hpp"

#include <algorithm>
#include <charconv>

namespace kvatlas {
namespace {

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

}  // namespace

bool is_canonical_integer(std::string_view id) {
  return round_trips<std::uint64_t>(id) || round_trips<std::int64_t>(id);
}

const FleetPool* FleetView::pool(std::string_view model, std::string_view routing_group) const {
  const auto group = groups.find(routing_group);
  if (group == groups.end()) return nullptr;
  const auto found = group->second.find(model);
  return found == group->second.end() ? nullptr : &found->second;
}

std::shared_ptr<const FleetView> Fleet::view() const {
  const auto current = [this] { return view_ && view_version_ == catalog_.version(); };
  {
    const std::shared_lock lock(mutex_);
    if (current()) return view_;
  }
  const std::lock_guard lock(mutex_);
  if (!current()) rebuild();
  return view_;
}

void Fleet::rebuild() const {
  // Read first: a change during the rebuild then leads to another.
  view_version_ = catalog_.version();
  auto view = std::make_shared<FleetView>();
  for (const auto& source : catalog_.sources()) {
    const SourceKey& key = source->key();
    if (view->pool(key.model, key.routing_group) != nullptr) continue;
    auto index = catalog_.pool(key.model, key.routing_group);
    if (!index) continue;
    FleetPool& pool = view->groups[key.routing_group][key.model];
    pool.index = std::move(index);
    pool.sources.reserve(pool.index->sources().size());
    for (const auto& each : pool.index->sources()) {
      const FleetSource& source = pool.sources.emplace_back(describe(each));
      if (source.adapters) pool.adapters.insert(source.adapters->begin(), source.adapters->end());
      view->sources.push_back(&source);
    }
  }
  std::ranges::sort(view->sources, {}, &FleetSource::key);

  std::set<std::string_view> urls;
  for (const FleetSource* source : view->sources) urls.insert(source->url);
  std::erase_if(engines_, [&](const auto& entry) { return !urls.contains(entry.first); });
  view_ = std::move(view);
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
  FleetSource source{.cache = cache,
                     .engine = &description_of(listing != nullptr ? listing->engine : EngineKind::vllm)};
  source.integer_id = listing != nullptr ? listing->integer_id : is_canonical_integer(source.key().worker);
  source.url = listing != nullptr && !listing->url.empty() ? listing->url : info.url;
  source.address = parse_if_valid(source.url);
  source.feed_cut = cut_feeds_.contains(source.id());
  if (const auto mark = marks_.find(source.key()); mark != marks_.end()) source.drain = mark->second;

  const auto add_adapters = [&](const std::optional<std::vector<std::string>>& names) {
    if (!names) return;
    if (!source.adapters) source.adapters.emplace();
    source.adapters->insert(names->begin(), names->end());
  };
  if (listing != nullptr) add_adapters(listing->adapters);
  if (source.address) {
    Engine& engine = engines_[source.url];
    engine.newest = std::max(engine.newest, source.id());
    if (source.id() <= engine.checked_up_to) {
      source.health = engine.health;
      source.health_error = engine.error;
    }
    source.awaits_check = source.health == Health::unchecked && listing == nullptr && !info.in_engine;
    add_adapters(engine.adapters);
  }
  return source;
}

void Fleet::set_health(const std::string& url, Health health, const std::string& reason) {
  const std::lock_guard lock(mutex_);
  const auto found = engines_.find(url);
  if (found == engines_.end()) return;
  Engine& engine = found->second;
  if (engine.health == health && engine.error == reason && engine.checked_up_to == engine.newest) return;
  engine.health = health;
  engine.error = reason;
  engine.checked_up_to = engine.newest;
  view_.reset();
}

void Fleet::set_adapters(const std::string& url, std::vector<std::string> names) {
  const std::lock_guard lock(mutex_);
  const auto found = engines_.find(url);
  if (found == engines_.end() || found->second.adapters == names) return;
  found->second.adapters = std::move(names);
  view_.reset();
}

void Fleet::list(const SourceKey& key, Listing listing) {
  const std::lock_guard lock(mutex_);
  listings_[key] = std::move(listing);
  view_.reset();
}

void Fleet::unlist(const SourceKey& key) {
  const std::lock_guard lock(mutex_);
  if (listings_.erase(key) > 0) view_.reset();
}

void Fleet::mark(const SourceKey& key, DrainMark mark) {
  const std::lock_guard lock(mutex_);
  // Other replicas may name any number of keys that have no source here.
  if (marks_.size() >= catalog_.limits().max_sources && !marks_.contains(key) && !catalog_.find(key)) return;
  DrainMark& present = marks_[key];
  if (mark.stamp <= present.stamp) return;
  present = mark;
  view_.reset();
}

void Fleet::unmark(const SourceKey& key) {
  const std::lock_guard lock(mutex_);
  if (marks_.erase(key) > 0) view_.reset();
}

std::map<SourceKey, DrainMark> Fleet::marks() const {
  const std::shared_lock lock(mutex_);
  return marks_;
}

void Fleet::set_cut_feeds(std::set<SourceId> sources) {
  const std::lock_guard lock(mutex_);
  if (sources == cut_feeds_) return;
  cut_feeds_ = std::move(sources);
  view_.reset();
}

}  // namespace kvatlas
