#include "events/learning/prompt_matcher.hpp"

#include <algorithm>
#include <ranges>
#include <utility>

namespace kvatlas {
namespace {

using Request = PromptMatcher::Request;

/// A store is compared with this many of a prompt's last blocks, which bounds the cost of a very repetitive one.
constexpr std::size_t max_compared_blocks = 64;
constexpr Duration expiry_interval = std::chrono::milliseconds(100);

template <typename Table, typename Key>
auto entries_of(Table& table, Key key) {
  const auto [first, last] = table.equal_range(key);
  return std::ranges::subrange(first, last) | std::views::values;
}

template <typename Key>
void erase_entry(std::unordered_multimap<Key, Request*>& table, Key key, const Request& request) {
  const auto [first, last] = table.equal_range(key);
  const auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second == &request; });
  if (found != last) table.erase(found);
}

/// The hashes that a store may give the prompt's last block.
std::vector<LocalHash> last_hashes(const PromptSent& prompt) {
  std::vector<LocalHash> hashes{prompt.hashes.back()};
  if (!prompt.unsalted_tail.empty()) hashes.push_back(prompt.unsalted_tail.back());
  return hashes;
}

/// Whether a stored chain could be the end of the request's prompt.
bool fits(const Request& request, bool has_parent, std::span<const StoredBlock> chain) {
  const std::vector<LocalHash>& hashes = request.prompt.hashes;
  if (has_parent ? chain.size() >= hashes.size() : chain.size() != hashes.size()) return false;
  const bool unsalted = chain.back().local != hashes.back();
  for (std::size_t back = 1; back <= std::min(chain.size(), max_compared_blocks); ++back) {
    const LocalHash stored = chain[chain.size() - back].local;
    if (request.hash_at(hashes.size() - back, unsalted).value_or(stored) != stored) return false;
  }
  return true;
}

}  // namespace

std::optional<LocalHash> Request::hash_at(std::size_t position, bool unsalted) const {
  if (!unsalted) return prompt.hashes[position];
  const std::size_t first = prompt.hashes.size() - prompt.unsalted_tail.size();
  return position < first ? std::nullopt : std::optional(prompt.unsalted_tail[position - first]);
}

void PromptMatcher::sent(PromptSent prompt, Time now) {
  if (prompt.hashes.empty()) return;
  bytes_ += memory_of(prompt);
  while (bytes_ > max_bytes && !requests_.empty()) forget(requests_.begin());
  Request& request = requests_.emplace_back(Request{std::move(prompt), now - report_lag_, now + longest_request});
  request.ambiguous = events_lost_ >= request.sent;
  by_id_.emplace(request.prompt.id, &request);
  if (request.prompt.known_blocks >= request.prompt.hashes.size()) return;

  for (const LocalHash last : last_hashes(request.prompt)) {
    by_last_block_.emplace(last, &request);
    for (const RecentStore& store : recent_) {
      if (store.time < request.sent) continue;
      for (std::size_t at = 0; at < store.blocks.size(); ++at) {
        if (store.blocks[at].local != last) continue;
        match_last_of(store.has_parent, std::span(store.blocks).first(at + 1), store.time);
      }
    }
  }
}

std::vector<const Request*> PromptMatcher::ended(const PromptEnded& end, Time now) {
  std::vector<const Request*> found;
  for (Request* request : entries_of(by_id_, end.id)) {
    request->end = end;
    request->expires = now + event_lag;
    const std::size_t cached_blocks = end.cached_tokens.value_or(0) / request->prompt.block_size;
    if (!end.served || cached_blocks >= request->prompt.hashes.size()) {
      stop_expecting_stores(*request);
      unmatch(*request);
    }
    found.push_back(request);
  }
  return found;
}

void PromptMatcher::stored(bool has_parent, std::span<const StoredBlock> blocks, Time now) {
  for (std::size_t at = 0; at < blocks.size() && !by_last_block_.empty(); ++at) {
    if (by_last_block_.contains(blocks[at].local)) match_last_of(has_parent, blocks.first(at + 1), now);
  }
  if (report_lag_ == Duration::zero() || recent_blocks_ + blocks.size() > max_recent_blocks) return;
  recent_.push_back({now, has_parent, {blocks.begin(), blocks.end()}});
  recent_blocks_ += blocks.size();
}

// Decides whose block the last of `chain` is.
void PromptMatcher::match_last_of(bool has_parent, std::span<const StoredBlock> chain, Time stored_at) {
  const BlockName name = chain.back().name;
  std::vector<Request*> fitting;
  std::vector<Request*> open;
  for (Request* request : entries_of(by_last_block_, chain.back().local)) {
    if (stored_at < request->sent || !fits(*request, has_parent, chain)) continue;
    // A request that has ended with a name gives way to those that have not, so that one text can be learnt for one
    // tenant after another.
    const bool settled = request->end && request->name;
    if (settled && request->name == name) return;
    fitting.push_back(request);
    if (!settled) open.push_back(request);
  }

  const bool clear = !open.empty() && std::ranges::all_of(open, [&](const Request* request) {
    return !request->ambiguous && request->name.value_or(name) == name &&
           request->prompt.hashes == open.front()->prompt.hashes;
  });
  for (Request* request : clear ? open : fitting) {
    if (!clear) {
      request->ambiguous = true;
      unmatch(*request);
    } else if (!std::exchange(request->name, name)) {
      matched_.push_back(request);
    }
  }
}

void PromptMatcher::unmatch(Request& request) {
  const std::optional<BlockName> name = std::exchange(request.name, std::nullopt);
  if (!name) return;
  std::erase(matched_, &request);
  // Equal prompts share a name, and only one of them has stored it.
  const auto twins = entries_of(by_last_block_, request.prompt.hashes.back());
  if (std::ranges::none_of(twins, [&](const Request* twin) { return twin->name == name; })) revoked_.push_back(*name);
}

void PromptMatcher::stop_expecting_stores(Request& request) {
  for (const LocalHash last : last_hashes(request.prompt)) erase_entry(by_last_block_, last, request);
}

PromptMatcher::Requests::iterator PromptMatcher::forget(Requests::iterator request) {
  stop_expecting_stores(*request);
  erase_entry(by_id_, request->prompt.id, *request);
  std::erase(matched_, &*request);
  bytes_ -= memory_of(request->prompt);
  return requests_.erase(request);
}

void PromptMatcher::events_lost(Time now) {
  events_lost_ = now;
  matched_.clear();
  for (Request& request : requests_) request.ambiguous = true;
}

void PromptMatcher::expire(Time now) {
  for (; !recent_.empty() && recent_.front().time < now - report_lag_; recent_.pop_front()) {
    recent_blocks_ -= recent_.front().blocks.size();
  }
  if (now < next_expiry_) return;
  next_expiry_ = now + expiry_interval;
  for (auto request = requests_.begin(); request != requests_.end();) {
    request = request->expires <= now ? forget(request) : std::next(request);
  }
}

std::vector<const Request*> PromptMatcher::take_matched() {
  std::vector<const Request*> matched(matched_.begin(), matched_.end());
  matched_.clear();
  return matched;
}

std::vector<BlockName> PromptMatcher::take_revoked() { return std::exchange(revoked_, {}); }

}  // namespace kvatlas
