#include "indexer/query/unknown_models.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas {
namespace {

constexpr std::size_t max_remembered = 16;
constexpr std::size_t max_name_bytes = 512;
constexpr std::size_t max_listed = 8;

std::string name_of(std::string_view model, std::string_view routing_group) {
  std::string name = fmt::format("\"{}\"", model.substr(0, max_name_bytes));
  if (routing_group != "default")
    name += fmt::format(" in routing group \"{}\"", routing_group.substr(0, max_name_bytes));
  return name;
}

}  // namespace

std::string describe_unknown_model(const Catalog& catalog, std::string_view model, std::string_view routing_group,
                                   bool own_group_only) {
  std::string known;
  std::size_t count = 0;
  const SourceKey* previous = nullptr;
  const auto sources = catalog.sources();
  for (const auto& source : sources) {
    const SourceKey& key = source->key();
    if (own_group_only && key.routing_group != routing_group) continue;
    if (previous != nullptr && previous->model == key.model && previous->routing_group == key.routing_group) continue;
    previous = &key;
    if (++count <= max_listed) known += (count == 1 ? "" : ", ") + name_of(key.model, key.routing_group);
  }
  if (count > max_listed) known += fmt::format(" and {} more", count - max_listed);
  const char* nobody = own_group_only ? "the routing group has no workers" : "there are no workers yet";
  return fmt::format("no worker serves model {}; {}", name_of(model, routing_group),
                     count == 0 ? nobody : "the workers serve " + known);
}

void UnknownModels::note(std::string_view model, std::string_view routing_group, Time now) {
  model = model.substr(0, max_name_bytes);
  routing_group = routing_group.substr(0, max_name_bytes);
  const std::lock_guard lock(mutex_);
  auto entry = std::ranges::find_if(
      asked_, [&](const Asked& asked) { return asked.model == model && asked.routing_group == routing_group; });
  if (entry == asked_.end()) {
    if (asked_.size() == max_remembered) asked_.erase(std::ranges::min_element(asked_, {}, &Asked::last));
    entry = asked_.insert(asked_.end(), {std::string(model), std::string(routing_group)});
  }
  ++entry->requests;
  entry->last = now;
}

std::vector<UnknownModels::Asked> UnknownModels::recent() const {
  const std::lock_guard lock(mutex_);
  return asked_;
}

}  // namespace kvatlas
