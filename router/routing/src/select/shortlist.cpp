#include "shortlist.hpp"

#include <algorithm>

#include "events/mix.hpp"

namespace kvatlas::routing {
namespace {

struct Quota {
  bool eligible;
  std::size_t holders;
  std::size_t others;
};

/// Sources that are ruled out still count in the pool's load, may lend their blocks, and explain misses.
constexpr Quota quotas[] = {{true, 16, 32}, {false, 4, 12}};

}  // namespace

void Shortlist::take(std::size_t position, double weight) {
  positions_.push_back(position);
  chosen_.emplace_back(pool_[position]).weight = weight;
}

void Shortlist::sample(std::uint64_t seed) {
  if (pool_.size() <= max_whole_pool) return;
  chosen_.reserve(max_whole_pool);
  positions_.reserve(max_whole_pool);
  const auto draw = [&] { return mix(mix(++seed)); };
  // Each rank is a match, and then random bits that decide between equal matches.
  std::vector<std::pair<std::uint64_t, std::size_t>> ranked;
  ranked.reserve(pool_.size());
  for (const Quota& quota : quotas) {
    ranked.clear();
    for (std::size_t position = 0; position < pool_.size(); ++position) {
      const Candidate& candidate = pool_[position];
      if (candidate.eligible != quota.eligible) continue;
      ranked.emplace_back(std::uint64_t{candidate.disk_tokens} << 32 | draw() >> 32, position);
    }
    const std::size_t holders = std::min(quota.holders, ranked.size());
    std::ranges::partial_sort(ranked, ranked.begin() + static_cast<std::ptrdiff_t>(holders), std::greater());
    for (const auto& [rank, position] : std::span(ranked).first(holders)) take(position, 1);

    const std::span rest = std::span(ranked).subspan(holders);
    const std::size_t others = std::min(quota.others, rest.size());
    for (std::size_t drawn = 0; drawn < others; ++drawn) {
      std::swap(rest[drawn], rest[drawn + draw() % (rest.size() - drawn)]);
      take(rest[drawn].second, static_cast<double>(rest.size()) / static_cast<double>(others));
    }
  }
}

void Shortlist::add(SourceId id) {
  const auto found = std::ranges::lower_bound(pool_, id, {}, &Candidate::id);
  const auto position = static_cast<std::size_t>(found - pool_.begin());
  if (found != pool_.end() && found->id == id && std::ranges::count(positions_, position) == 0) take(position, 1);
}

}  // namespace kvatlas::routing
