#include "rank.hpp"

#include <algorithm>
#include <cstdlib>

#include "base/log.hpp"
#include "base/random.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas::mock {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t prefill_tokens_per_step = 2048;
/// Without delays, this many tokens of a request are made before the others and the sockets have their turn.
constexpr std::size_t undelayed_tokens_per_step = 512;
constexpr auto flush_timeout = 5s;

BlockManagerOptions manager_options(const Options& options, std::uint32_t dp_rank, const BlockBytes* bytes) {
  PublisherOptions publisher{.nats = options.nats,
                             .source = {options.model, options.routing_group, options.worker, dp_rank}};
  validate(publisher.source);
  publisher.info.url = options.url;
  if (!options.no_delay) publisher.info.rates.prefill_tokens_per_s = static_cast<float>(options.prefill_rate);
  return {.block_size = options.block_size,
          .device_blocks = static_cast<std::uint32_t>(options.cache_tokens / options.block_size),
          .storage = bytes == nullptr ? nullptr : bytes->tiers(),
          .disk_filter = !options.no_disk_filter,
          .publisher = publisher};
}

}  // namespace

struct Rank::Job {
  Job(http::Exchange& exchange, Request parsed, Api kind, std::uint64_t serial)
      : request(std::move(parsed)), reply(exchange, request, kind, serial), changed(exchange.loop()) {}

  Request request;
  Reply reply;
  SlotOptions hashing;
  /// Equal prompts get equal replies.
  std::uint64_t reply_seed = 0;
  bool flush_events = false;

  std::optional<Slot> slot;
  bool admitted = false;
  std::size_t cached_tokens = 0;
  std::size_t committed_tokens = 0;
  /// The prompt tokens that are computed when the present step ends.
  std::size_t prefilled_tokens = 0;
  std::size_t generated_tokens = 0;
  /// Its client does not keep up.
  bool stalled = false;
  bool finished = false;
  /// Notified when either of those two is set.
  http::Event changed;
};

Rank::Rank(http::EventLoop& loop, const Options& options, std::uint32_t dp_rank)
    : options_(options),
      bytes_(options.host_cache_tokens + options.disk_cache_tokens == 0
                 ? nullptr
                 : std::make_unique<BlockBytes>(options, dp_rank)),
      blocks_(manager_options(options, dp_rank, bytes_.get())),
      serial_(random_word() << 32),
      timer_(loop),
      poll_(loop) {}

Rank::~Rank() = default;

http::Task<> Rank::serve(http::Exchange& exchange, Request request, Api kind, SlotOptions hashing, bool flush_events) {
  const std::stop_token hang_up = exchange.hang_up();
  Job job(exchange, std::move(request), kind, serial_++);
  const std::span<const Token> prompt = job.request.prompt;
  const auto tail = prompt.last(std::min<std::size_t>(prompt.size(), 64));
  job.reply_seed = hash_bytes({reinterpret_cast<const char*>(tail.data()), tail.size_bytes()}, prompt.size());
  job.hashing = hashing;
  job.flush_events = flush_events;
  exchange.release_body();
  const auto place = waiting_.insert(waiting_.end(), &job);

  while (!job.finished && !hang_up.stop_requested()) {
    job.stalled = false;
    wake();
    co_await job.changed.wait(hang_up);
    if (job.stalled) co_await exchange.flush();
  }
  if (job.finished) co_return;
  ++stats_.aborted;
  (job.admitted ? running_ : waiting_).erase(place);
  job.slot.reset();
  report_load();
  wake();
}

void Rank::wake() {
  if (stepping_) return;
  step_end_ = Clock::now();
  begin_step();
}

bool Rank::awaits_peer(Job& job) {
  if (!job.slot) job.slot = blocks_.open(job.request.prompt, job.hashing);
  return job.slot->fetching();
}

bool Rank::admit(Job& job) {
  const Time asked = Clock::now();
  job.slot->match();
  const CacheHit hit = job.slot->wait();
  if (hit.host_blocks + hit.disk_blocks > 0) announce_rates(hit, Clock::now() - asked);
  job.cached_tokens = hit.tokens;
  verify_hit(job);
  // Blocks on their way to a lower tier may be all that stands in the way.
  const auto make_room = [&] { return job.slot->allocate(job.request.prompt.size()); };
  if (!make_room() && !(bytes_ && blocks_.drain(flush_timeout) && make_room())) {
    job.slot->preempt();
    return false;
  }
  job.admitted = true;
  job.committed_tokens = job.prefilled_tokens = job.cached_tokens;
  stats_.prompt_tokens += job.request.prompt.size();
  stats_.cached_tokens += job.cached_tokens;
  return true;
}

// A load from both tiers is put down to the disk, which takes most of its time.
void Rank::announce_rates(const CacheHit& hit, Duration load_time) {
  if (blocks_.publisher() == nullptr || options_.no_delay) return;
  Rates rates = blocks_.publisher()->info().rates;
  const auto tokens =
      static_cast<double>((hit.disk_blocks > 0 ? hit.disk_blocks : hit.host_blocks) * options_.block_size);
  const auto measured = static_cast<float>(tokens / to_seconds(std::max<Duration>(load_time, 1us)));
  float& rate = hit.disk_blocks > 0 ? rates.disk_tokens_per_s : rates.host_tokens_per_s;
  rate = rate == 0 ? measured : 0.8F * rate + 0.2F * measured;
  blocks_.publisher()->set_rates(rates);
}

void Rank::verify_hit(const Job& job) const {
  for (std::size_t i = 0; bytes_ && i < job.cached_tokens / options_.block_size; ++i) {
    if (bytes_->holds(job.slot->block_ids()[i], job.slot->hashes()[i])) continue;
    log::error("block {} of a cache hit has wrong bytes", i);
    std::_Exit(1);
  }
}

void Rank::begin_step() {
  std::size_t budget = prefill_tokens_per_step;
  std::size_t decoding = 0;
  const auto prefill = [&](Job& job) {
    const std::size_t left = job.request.prompt.size() - job.prefilled_tokens;
    const std::size_t tokens = options_.no_delay ? left : std::min(left, budget);
    job.prefilled_tokens += tokens;
    budget -= std::min(tokens, budget);
    decoding += left == 0 && !job.stalled;
  };
  for (Job* job : running_) prefill(*job);
  // A request is matched only when its turn comes, so it finds what those before it have computed.
  for (auto next = waiting_.begin(); budget > 0 && next != waiting_.end();) {
    const auto place = next++;
    if (awaits_peer(**place)) {
      poll_.start(1ms, [this] { wake(); });
      continue;
    }
    if (!admit(**place)) break;
    running_.splice(running_.end(), waiting_, place);
    prefill(*running_.back());
    if (options_.no_delay) break;
  }
  report_load();
  const std::size_t prefilled = prefill_tokens_per_step - budget;
  stepping_ = prefilled > 0 || decoding > 0;
  if (!stepping_) return;
  const Time now = Clock::now();
  if (!options_.no_delay) {
    const std::chrono::duration<double> prefill_time(static_cast<double>(prefilled) / options_.prefill_rate);
    const Time due = step_end_ + options_.step_time + options_.decode_time * static_cast<std::int64_t>(decoding) +
                     std::chrono::round<Duration>(prefill_time);
    // Timers fire late, and by more on a busy machine. The next step makes up for as much of that as it can.
    step_end_ = std::max(due, now - 1ms);
    stats_.lost += step_end_ - due;
  }
  timer_.start(std::max<Duration>(step_end_ - now, 0s), [this] { end_step(); });
}

void Rank::end_step() {
  running_.remove_if([this](Job* job) { return advance(*job); });
  begin_step();
}

void Rank::commit(Job& job, std::size_t tokens) {
  if (tokens <= job.committed_tokens || !job.slot->allocate(tokens)) return;
  for (std::size_t i = job.committed_tokens / options_.block_size; bytes_ && i < tokens / options_.block_size; ++i) {
    bytes_->compute(job.slot->block_ids()[i], job.slot->hashes()[i]);
  }
  job.slot->commit(tokens);
  job.committed_tokens = tokens;
}

bool Rank::advance(Job& job) {
  commit(job, job.prefilled_tokens);
  if (job.prefilled_tokens < job.request.prompt.size() || job.stalled) return false;
  const std::size_t count = std::min(job.request.max_tokens - job.generated_tokens,
                                     options_.no_delay ? undelayed_tokens_per_step : std::size_t{1});
  Token tokens[undelayed_tokens_per_step];
  for (std::size_t i = 0; i < count; ++i) {
    const Word& word = reply_word(job.reply_seed, job.generated_tokens++);
    job.reply.add(word);
    tokens[i] = word.token;
  }
  stats_.generated_tokens += count;
  job.slot->append({tokens, count});
  // The newest token has been sampled but not computed.
  commit(job, job.slot->token_count() - 1);
  if (job.generated_tokens < job.request.max_tokens) {
    job.stalled = !job.reply.flush();
    if (job.stalled) job.changed.notify();
    return false;
  }
  job.slot->free();
  // Offloads have no computation to hide behind, and the next request would evict their blocks first.
  if (bytes_ && options_.no_delay) blocks_.drain(flush_timeout);
  if (job.flush_events) flush();
  job.reply.finish(job.cached_tokens);
  job.finished = true;
  job.changed.notify();
  ++stats_.finished;
  return true;
}

bool Rank::flush() {
  return blocks_.drain(flush_timeout) && (blocks_.publisher() == nullptr || blocks_.publisher()->flush(flush_timeout));
}

void Rank::report_load() {
  if (blocks_.publisher() == nullptr) return;
  blocks_.publisher()->set_load(static_cast<std::uint32_t>(running_.size()),
                                static_cast<std::uint32_t>(waiting_.size()));
}

RankStats Rank::stats() const {
  RankStats stats = stats_;
  stats.running = running_.size();
  stats.waiting = waiting_.size();
  return stats;
}

}  // namespace kvatlas::mock
