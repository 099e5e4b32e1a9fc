#include "open_fetches.hpp"

namespace kvatlas::routing {

void OrderToSend::send(const Prompt& prompt, std::span<const Candidate> candidates) const {
  if (!fetch) return;
  FetchOrder order{.blocks = hashes_for(prompt, fetch->block_size),
                   .sources = {candidates[offer.lender].source->info().peer.address},
                   .timeout = std::chrono::ceil<std::chrono::milliseconds>(offer.timeout),
                   .awaited = is_awaited};
  order.blocks.resize(std::min<std::size_t>(order.blocks.size(), offer.hit / fetch->block_size));
  if (offer.spare) order.sources.push_back(candidates[*offer.spare].source->info().peer.address);
  candidates[candidate].source->send_order(id, std::move(order));
}

OrderToSend OpenFetches::open(const DecisionInput& input, std::size_t position, std::shared_ptr<SourceStats> receiver,
                              std::shared_ptr<SourceStats> lender) {
  const FetchOffer& offer = input.candidates[position].fetch.value();
  const auto fetch = std::make_shared<Fetch>(lender->key, offer.tokens, receiver->vitals.block_size);
  const bool is_alone = receiver->link.incoming_tokens == 0 && lender->link.outgoing_tokens == 0;
  receiver->link.incoming_tokens += offer.tokens;
  lender->link.outgoing_tokens += offer.tokens;
  open_.emplace(next_id_, Open{fetch, std::move(receiver), std::move(lender), input.now, offer.timeout, is_alone});
  return {.id = next_id_++, .candidate = position, .offer = offer, .fetch = fetch};
}

void OpenFetches::take_reply(std::uint64_t id, const std::optional<FetchResult>& result, Time now) {
  const auto found = open_.find(id);
  if (found == open_.end()) return;
  if (!result) return found->second.fetch->update({.is_taken = true});
  close(found->second, result, now);
  open_.erase(found);
}

void OpenFetches::expire(Time now) {
  std::erase_if(open_, [&](const auto& entry) {
    const Open& open = entry.second;
    const bool is_overdue = now - open.sent >= grace + (open.fetch->progress().is_taken ? open.timeout : Duration());
    if (is_overdue) close(open, std::nullopt, now);
    return is_overdue;
  });
}

void OpenFetches::close(const Open& open, const std::optional<FetchResult>& result, Time now) {
  PeerLink& receiver = open.receiver->link;
  PeerLink& lender = open.lender->link;
  receiver.incoming_tokens -= open.fetch->tokens;
  lender.outgoing_tokens -= open.fetch->tokens;
  const Fetch::Progress progress{.is_taken = result.has_value(), .is_over = true, .result = result};
  open.fetch->update(progress);
  if (!result) {
    ++receiver.totals.unanswered;
    return receiver.fetching.failed(progress.outcome(), now);
  }

  const std::uint64_t tokens = std::uint64_t{result->blocks} * open.fetch->block_size;
  ++receiver.totals.fetches.at(static_cast<std::size_t>(result->outcome));
  receiver.totals.fetched_tokens += tokens;
  lender.totals.lent_tokens += tokens;

  const bool ran_to_its_end = result->outcome == FetchOutcome::complete || result->outcome == FetchOutcome::late;
  if (ran_to_its_end && tokens > 0 && open.is_alone && result->took > Duration::zero()) {
    for (LinkRate* rate : {&receiver.rate, &lender.rate, &open.receiver->pool->link_rate}) {
      rate->add(static_cast<double>(tokens), to_seconds(result->took), now);
    }
  }
  // Either end may be at fault. The sound one soon succeeds with another partner, which ends its streak.
  if (result->outcome == FetchOutcome::complete || (ran_to_its_end && tokens > 0)) {
    receiver.fetching.succeeded();
    lender.lending.succeeded();
  } else if (result->outcome == FetchOutcome::no_room || result->outcome == FetchOutcome::cancelled) {
    receiver.fetching.failed(progress.outcome(), now);
  } else {
    lender.lending.failed(progress.outcome(), now);
    if (result->outcome > FetchOutcome::cancelled && lender.lending.cause().empty())
      receiver.fetching.failed(progress.outcome(), now);
  }
}

}  // namespace kvatlas::routing
