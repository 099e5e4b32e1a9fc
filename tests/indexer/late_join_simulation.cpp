// The real stream, learner and index code joins a model of vLLM whose cache is already warm.
#include <fmt/core.h>

#include <deque>
#include <list>
#include <random>

#include "events/engine/engine_stream.hpp"
#include "events/mirror.hpp"
#include "indexer/catalog.hpp"
#include "tests/indexer/engine_model.hpp"
#include "tests/support/seeds.hpp"

namespace kvatlas::test {
namespace {

using namespace std::chrono_literals;

constexpr std::uint32_t block_size = EngineModel::block_size;
constexpr Duration step_time = 50ms;

/// Follows the engine as a router does, or as a relay does with a router behind it.
class Reader {
 public:
  explicit Reader(bool relayed) : prompts(relayed ? 250ms : 0ms), relayed_(relayed) {
    source_->set_info({.block_size = block_size});
  }

  void receive(std::uint64_t sequence, std::string_view batch, Time now) {
    stream_.live(sequence, batch, now, events_);
    apply(now);
  }

  void apply(Time now) {
    const EditCache edit = [this](const auto& change) { relayed_ ? change(mirror_) : source_->edit(change); };
    edit([this](Resolver& cache) { events_.play(cache); });
    stream_.learn(prompts, events_, now, edit);
    source_->apply(relayed_changes_);
    events_.reset();
    relayed_changes_.reset();
  }

  void start_from(const Reader& other, Time now) {
    const std::string checkpoint = other.stream_.begin_checkpoint([&](EventSink& sink) {
      EventBatch events;
      other.relayed_ ? other.mirror_.dump(events) : other.source_->dump(events);
      events.play(sink);
    })();
    stream_.restore(checkpoint, CheckpointOrigin::sibling, now, events_);
    apply(now);
  }

  std::size_t score(const SaltedTokens& prompt) const {
    const auto overlaps = catalog_.pool("m", "default")->match(prompt.tokens, hash_seed("", prompt.salt));
    return overlaps.empty() ? 0 : overlaps.front().device;
  }

  PromptInbox prompts;

 private:
  bool relayed_;
  Catalog catalog_;
  std::shared_ptr<CatalogSource> source_ = catalog_.open({.model = "m", .worker = "w"}, FeedKind::zmq, !relayed_);
  EngineStream stream_{EngineOptions{}};
  EventBatch events_;
  EventBatch relayed_changes_;
  Mirror mirror_{relayed_changes_, true};
};

/// What makes a run hard. With none of it, every prompt has its own ending and the reader must learn each one.
struct Trouble {
  /// Prompts are made of a few pieces, so that they repeat themselves and end alike.
  bool repetition = false;
  /// Half of the prompts come from a replica that tells this reader nothing.
  bool second_replica = false;
  /// Events and reports are late, requests fail, batches are lost, and the reader is replaced by a new one.
  bool faults = false;
};

class Simulation {
 public:
  Simulation(std::uint64_t seed, Trouble trouble) : random_(seed), trouble_(trouble), engine_(30 + below(300)) {}

  std::string run() {
    busy_for(20 + below(60));
    reader_ = std::make_unique<Reader>(relayed_);
    for (std::size_t round = 0; round < 12 && failure_.empty(); ++round) {
      busy_for(1 + below(20));
      check_for_false_hits();
      if (trouble_.faults && chance(10)) replace_reader();
    }
    return failure_;
  }

 private:
  struct Request {
    std::uint64_t id;
    SaltedTokens text;
    std::size_t prompt_tokens;
    bool reported;
    std::size_t steps_in_queue;
    std::size_t output_tokens;
    std::optional<std::size_t> cached_blocks;
    std::size_t computed_blocks = 0;
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool chance(std::size_t percent) { return below(100) < percent; }
  bool is_easy() const { return !trouble_.repetition && !trouble_.second_replica && !trouble_.faults; }

  void append(SaltedTokens& text, std::size_t tokens) {
    const auto piece = static_cast<Token>(below(3));
    for (std::size_t at = 0; at < tokens; ++at) text.tokens.push_back(trouble_.repetition ? piece : ++last_token_);
  }

  // A new chat under one of three system prompts, of which two start alike, or the next turn of an old one.
  SaltedTokens next_prompt() {
    SaltedTokens prompt;
    if (!texts_.empty() && chance(50)) {
      prompt = texts_[texts_.size() - 1 - below(std::min<std::size_t>(texts_.size(), 12))];
      if (trouble_.repetition && chance(20)) return prompt;
    } else {
      prompt.salt = salted_ ? std::string(below(3), 's') : "";
      const auto system = static_cast<Token>(below(3));
      for (Token at = 0; at < 10; ++at) prompt.tokens.push_back(10 + at + (at >= 4 * system ? 20 * system : 0));
    }
    append(prompt, block_size + below(7));
    return prompt;
  }

  void report(PromptReport message) {
    const Duration delay = relayed_ && trouble_.faults ? below(4) * step_time : 0ms;
    reports_.emplace_back(now_ + delay, std::move(message));
    deliver_reports();
  }

  void send() {
    const SaltedTokens prompt = next_prompt();
    const bool reported = reader_ && !(trouble_.second_replica && chance(50));
    running_.push_back({++last_id_, prompt, prompt.tokens.size(), reported, below(4), below(5)});
    if (!reported) return;
    const HashSeed seed = hash_seed("", prompt.salt);
    PromptSent sent{last_id_,
                    block_size,
                    static_cast<std::uint32_t>(prompt.tokens.size()),
                    static_cast<std::uint32_t>(reader_->score(prompt)),
                    seed,
                    local_hashes(prompt.tokens, block_size, seed)};
    if (!prompt.salt.empty()) sent.unsalted_tail = local_hashes(prompt.tokens, block_size);
    report(std::move(sent));
  }

  /// Returns whether the request has ended.
  bool advance(Request& request) {
    if (request.steps_in_queue > 0) {
      --request.steps_in_queue;
      if (!trouble_.faults || !chance(3)) return false;
      if (request.reported) report(PromptEnded{request.id, false});
      return true;
    }
    const std::size_t held = engine_.held_blocks(request.text);
    if (!request.cached_blocks) request.cached_blocks = std::min(held, request.prompt_tokens / block_size);
    const bool decoding = request.computed_blocks >= request.prompt_tokens / block_size;
    if (decoding && request.output_tokens-- == 0) return finish(request);
    if (decoding) append(request.text, 1);
    const std::size_t blocks = std::min(request.text.tokens.size() / block_size, held + 1 + below(6));
    engine_.compute(request.text, std::exchange(request.computed_blocks, blocks), blocks);
    return false;
  }

  bool finish(const Request& request) {
    engine_.release(request.text, request.computed_blocks);
    texts_.push_back(request.text);
    if (!request.reported) return true;
    PromptEnded end{request.id, true};
    if (reports_hits_) end.cached_tokens = *request.cached_blocks * block_size;
    report(end);
    const SaltedTokens prompt{request.text.salt,
                              {request.text.tokens.begin(),
                               request.text.tokens.begin() + static_cast<std::ptrdiff_t>(request.prompt_tokens)}};
    if (is_easy() && reader_->score(prompt) != request.prompt_tokens / block_size) fail("was not learnt", prompt);
    return true;
  }

  void deliver_reports() {
    for (; !reports_.empty() && reports_.front().first <= now_; reports_.pop_front()) {
      reader_->prompts.push(std::move(reports_.front().second), now_);
    }
  }

  void step() {
    now_ += step_time;
    running_.remove_if([this](Request& request) { return advance(request); });
    if (std::string batch = engine_.take_batch(); !batch.empty()) {
      batches_.push_back({now_ + (trouble_.faults ? below(4) * step_time : 0ms), sequence_++, std::move(batch)});
    }
    if (!reader_) return batches_.clear();
    deliver_reports();
    for (; !batches_.empty() && batches_.front().due <= now_; batches_.pop_front()) {
      // A lost batch shows only when the next one comes.
      if (trouble_.faults && batches_.size() > 1 && chance(2)) continue;
      reader_->receive(batches_.front().sequence, batches_.front().bytes, now_);
    }
    reader_->apply(now_);
    if (is_easy()) check_for_false_hits();
  }

  /// Ends when every request has ended and every message has arrived.
  void busy_for(std::size_t steps) {
    for (; steps > 0; --steps) {
      if (chance(load_)) send();
      step();
    }
    while (!running_.empty() || !batches_.empty() || !reports_.empty()) step();
    if (chance(30)) now_ += 3s;
  }

  void replace_reader() {
    auto next = std::make_unique<Reader>(relayed_);
    if (chance(70)) next->start_from(*reader_, now_);
    reader_ = std::move(next);
  }

  // Tries each text under each salt, and after the start of another text.
  void check_for_false_hits() {
    for (std::size_t at = texts_.size() - std::min<std::size_t>(texts_.size(), is_easy() ? 25 : 100);
         at < texts_.size(); ++at) {
      SaltedTokens spliced = texts_[at];
      std::copy_n(texts_[below(texts_.size())].tokens.begin(), 10, spliced.tokens.begin());
      for (const SaltedTokens& text :
           {texts_[at], spliced, SaltedTokens{std::string(below(3), 's'), texts_[at].tokens}}) {
        if (reader_->score(text) > engine_.held_blocks(text)) fail("is a false hit", text);
      }
    }
  }

  void fail(std::string_view what, const SaltedTokens& text) {
    if (!failure_.empty()) return;
    failure_ = fmt::format("at {} ms, a prompt of {} tokens with the salt '{}' {}: it scores {} blocks of {}",
                           now_.time_since_epoch() / 1ms, text.tokens.size(), text.salt, what, reader_->score(text),
                           engine_.held_blocks(text));
  }

  struct Batch {
    Time due;
    std::uint64_t sequence;
    std::string bytes;
  };

  std::mt19937_64 random_;
  const Trouble trouble_;
  const bool relayed_ = chance(50);
  const bool salted_ = chance(50);
  /// Without the engine's word, a prompt that was a whole hit cannot be told from a stranger's that ends alike.
  const bool reports_hits_ = trouble_.repetition || chance(50);
  const std::size_t load_ = 10 + below(80);
  EngineModel engine_;
  std::unique_ptr<Reader> reader_;

  Time now_;
  Token last_token_ = 1000;
  std::uint64_t last_id_ = 0;
  std::uint64_t sequence_ = 0;
  std::vector<SaltedTokens> texts_;
  std::list<Request> running_;
  std::deque<Batch> batches_;
  std::deque<std::pair<Time, PromptReport>> reports_;
  std::string failure_;
};

TEST_CASE("simulation: a late reader learns each routed prompt, and scores no block once its eviction could be seen") {
  check_seeds([](std::uint64_t seed) { return Simulation(seed, {}).run(); }, 100);
}

TEST_CASE("simulation: repetitive prompts, salts, a second replica and faults give a late reader no false hit") {
  const auto simulate = [](std::uint64_t seed) {
    return Simulation(seed, {seed % 4 != 0, seed % 3 != 0, seed % 5 < 3}).run();
  };
  check_seeds(simulate, 400);
}

}  // namespace
}  // namespace kvatlas::test
