#include "fetch_offers.hpp"

namespace kvatlas::routing {
namespace {

using Seconds = std::chrono::duration<double>;

/// Only the peers with the longest prefixes are considered.
constexpr std::size_t max_lenders = 4;
/// A fetch must take less than this share of the prefill that it saves.
constexpr double most_share = 0.8;
/// The order's way over NATS, and a round trip to the source.
constexpr double overhead_s = 0.002;
/// Stands in for the prefill rate of a pool that has neither announced one nor been timed.
constexpr double usual_prefill_rate = 8000;
/// A fetch gets twice its expected time, but at least this, so that a busy moment does not fail it.
constexpr double least_timeout_s = 0.25;
/// A link that was too slow gets this long to show that it has become faster.
constexpr double retrial_s = 0.05;
constexpr Duration copy_timeout = std::chrono::minutes(1);

/// A hybrid model's windows and states are not fetched, and its other blocks are of no use without them.
bool has_peers(const SourceVitals& vitals) {
  return vitals.peer_family && !vitals.silent && !vitals.needs_resume_points;
}

/// The slower of the two ends counts. One that has not been timed is taken to be like its pool.
const LinkRate& slower_link(const SourceStats& one, const SourceStats& other) {
  const auto link_of = [](const SourceStats& source) -> const LinkRate& {
    return source.link.rate.tokens_per_s() > 0 ? source.link.rate : source.pool->link_rate;
  };
  return link_of(one).tokens_per_s() <= link_of(other).tokens_per_s() ? link_of(one) : link_of(other);
}

std::optional<FetchOffer> offer_from(const DecisionInput& input, const CandidateState& at, std::size_t position,
                                     Purpose purpose) {
  const CandidateState& lender = input.candidates[position];
  const SourceVitals& theirs = lender.match->vitals;
  if (theirs.peer_family != at.match->vitals.peer_family || theirs.block_size != at.match->vitals.block_size) return {};
  // Only the index counts here. What the history adds may not have been computed yet.
  const std::uint64_t most_tokens = std::uint64_t{FetchOrder::max_blocks} * theirs.block_size;
  const auto lent = static_cast<std::uint32_t>(std::min<std::uint64_t>(lender.match->disk_tokens, most_tokens));
  FetchOffer offer{.lender = position, .hit = input.hit(at, lent)};
  if (offer.hit <= input.hit(at)) return {};
  offer.tokens = offer.hit - input.hit(at);

  const LinkRate& link = slower_link(*at.source, *lender.source);
  const double queued = std::max(at.source->link.incoming_tokens, lender.source->link.outgoing_tokens);
  const double from_disk = offer.hit - std::clamp(lender.match->host_tokens, input.hit(at), offer.hit);
  const auto time_for = [](double tokens, double rate) { return rate > 0 ? tokens / rate : 0; };
  const double seconds = overhead_s + std::max(time_for(queued + offer.tokens, link.tokens_per_s()),
                                               time_for(from_disk, theirs.rates.disk_tokens_per_s));
  const double prefill_rate = at.source->prefill_rate() > 0 ? at.source->prefill_rate() : usual_prefill_rate;
  offer.cost = seconds * prefill_rate;
  offer.timeout = copy_timeout;
  if (purpose == Purpose::copy) return offer;

  const bool pays = offer.cost < most_share * offer.tokens;
  const double prefill_s = offer.tokens / prefill_rate;
  double timeout_s = std::max(2 * seconds, least_timeout_s);
  if (link.tokens_per_s() == 0) {
    if (!pays || queued > 0) return {};
    offer.is_trial = true;
    timeout_s = prefill_s;
  } else if (!pays) {
    if (!link.is_stale(input.now) || queued > 0 || prefill_s < retrial_s) return {};
    offer.is_trial = true;
    timeout_s = retrial_s;
  }
  offer.timeout = std::chrono::round<Duration>(Seconds(std::min(timeout_s, prefill_s)));
  return offer;
}

}  // namespace

void add_fetch_offers(DecisionInput& input, Purpose purpose) {
  std::vector<std::size_t> lenders;
  for (const CandidateState& at : input.candidates) {
    if (has_peers(at.match->vitals) && at.match->disk_tokens > 0 && !at.source->link.lending.is_resting(input.now)) {
      lenders.push_back(at.source->position);
    }
  }
  if (lenders.empty()) return;
  const auto middle = lenders.begin() + static_cast<std::ptrdiff_t>(std::min(lenders.size(), max_lenders));
  std::ranges::partial_sort(lenders, middle, std::greater(), [&](std::size_t position) {
    const CandidateState& lender = input.candidates[position];
    return std::pair(lender.match->disk_tokens, -lender.source->link.outgoing_tokens);
  });
  lenders.erase(middle, lenders.end());

  const auto worth = [&](const FetchOffer& offer) {
    return offer.tokens - (purpose == Purpose::copy ? 0 : offer.cost);
  };
  for (const std::size_t position : input.eligible) {
    CandidateState& at = input.candidates[position];
    if (!has_peers(at.match->vitals) || !at.match->vitals.fetches || at.match->only_decodes) continue;
    if (at.source->link.fetching.is_resting(input.now)) continue;
    for (const std::size_t lender : lenders) {
      std::optional<FetchOffer> offer = offer_from(input, at, lender, purpose);
      if (!offer) continue;
      if (!at.fetch || worth(*offer) > worth(*at.fetch)) std::swap(offer, at.fetch);
      if (offer && !at.fetch->spare) at.fetch->spare = offer->lender;
    }
  }
}

}  // namespace kvatlas::routing
