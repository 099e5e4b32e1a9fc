#include "log/replay.hpp"

#include <algorithm>
#include <cstdio>
#include <thread>

#include "base/line_reader.hpp"
#include "base/log.hpp"
#include "base/stop_signal.hpp"
#include "frame_streams.hpp"
#include "indexer/query/query.hpp"
#include "progress.hpp"
#include "report.hpp"
#include "republisher.hpp"

namespace kvatlas::logs {
namespace {

using namespace std::chrono_literals;

/// Stops a replay whose answers would all be empty for want of --model or --block-size.
class MissingFacts final : public SyncObserver {
 public:
  explicit MissingFacts(bool needs_model) : needs_model_(needs_model) {}

  void described(const CatalogSource& source) override {
    if (needs_model_ && source.key().model == unnamed_model) {
      throw std::invalid_argument("this log does not name its model; give --model, and for Dynamo's logs --block-size");
    }
  }
  void applied(const CatalogSource& source, const EventBatch&) override {
    if (source.block_size() == 0 && source.counts().stored_blocks > 0) {
      throw std::invalid_argument("this log does not say how many tokens a block has; give --block-size");
    }
  }
  void gap(const CatalogSource&) override {}
  void replaced(const CatalogSource&) override {}
  void closed(const CatalogSource&, bool) override {}

 private:
  const bool needs_model_;
};

/// False if any query was malformed.
bool answer_queries(const Catalog& catalog, LineReader& queries) {
  bool all_good = true;
  std::string reply;
  while (const auto line = queries.next()) {
    const bool by_hash = line->text.find("\"block_hashes\"") != std::string_view::npos &&
                         line->text.find("\"token_ids\"") == std::string_view::npos;
    const int status =
        by_hash ? api::answer_query_by_hash(catalog, line->text, reply) : api::answer_query(catalog, line->text, reply);
    if (reply.ends_with('\n')) reply.pop_back();
    fmt::print("{}\n", reply);
    // Whoever pipes queries in may wait for each reply.
    if (!queries.progress()) std::fflush(stdout);
    if (status == 200 || status == 404) continue;
    log::error("{}: line {}: {}", queries.name(), line->number, reply);
    all_good = false;
  }
  return all_good;
}

class Replay {
 public:
  explicit Replay(const ReplayOptions& options)
      : options_(options),
        timeline_(options.until, options.speed),
        missing_facts_(!options.query_file.empty() || !options.nats.url.empty()),
        printer_(options.json) {
    std::vector<SyncObserver*> observers;
    if (!options.query_file.empty()) queries_.emplace(options.query_file);
    if (!options.prefixes.empty()) {
      history_.emplace(catalog_, options, [this](const PrefixChange& change) {
        printer_.print(change, timeline_.last_time(), input_->place());
      });
    }
    input_.emplace(options.files);
    if (!options.nats.url.empty()) {
      catch_stop_signals();
      republisher_.emplace(options.nats);
    }
    if (queries_ || history_ || republisher_) observers.push_back(&missing_facts_);
    if (history_) observers.push_back(&*history_);
    if (republisher_) observers.push_back(&*republisher_);
    state_.emplace(catalog_, LogStateOptions{options.model, options.block_size, history_.has_value()}, observers);
  }

  int run() {
    play_all();
    state_->finish();
    if (republisher_) republisher_->finish();
    bool good = check_whole();

    if (queries_) {
      good &= answer_queries(catalog_, *queries_);
    } else if (history_) {
      if (history_->is_searching()) log::warn("no prefix in the logs has that hash; check the key and the logs' times");
      if (options_.json || !history_->is_searching()) printer_.finish();
    } else {
      print_summary(*state_, input_->totals(), timeline_, options_.json);
    }
    if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
    if (options_.hold && !stopped()) {
      log::info("the log has ended; its workers stay on NATS until this program is stopped");
      wait_for_stop();
    }
    return good ? 0 : 1;
  }

 private:
  bool stopped() const { return republisher_ && stop_requested(); }

  void play_all() {
    FrameStreams streams(*state_, {options_.engine, options_.block_size});
    while (const LogRecord* record = input_->next()) {
      if (!timeline_.admit(*record) || !wait_until(timeline_.due())) return;
      try {
        if (record->kind == LogRecord::Kind::frames) {
          streams.live(*record, Time());
        } else {
          state_->play(*record);
        }
      } catch (const DecodeError& error) {
        input_->reject(error.what());
      }
    }
    // Dynamo's timestamps are in milliseconds, and one that is copied from a log has no unit.
    if (const std::string& until = options_.until;
        !until.empty() && until.find_first_not_of("0123456789") == std::string::npos) {
      log::warn("the whole log is within --until {0}, which is in seconds; for milliseconds write {0}ms", until);
    }
  }

  /// False if the replay was stopped.
  bool wait_until(Time due) {
    while (!stopped()) {
      if (progress_timer_.due()) {
        const std::optional<double> share = input_->progress();
        log::info("read {} lines{}{}", input_->totals().lines, share ? fmt::format(" ({:.0f}%)", *share * 100) : "",
                  timeline_.last_time() ? ", up to " + *timeline_.last_time() : "");
      }
      const Time now = Clock::now();
      if (now >= due) return true;
      std::fflush(stdout);
      std::this_thread::sleep_for(std::min<Duration>(due - now, 100ms));
    }
    return false;
  }

  bool check_whole() const {
    const bool trimmed =
        std::ranges::any_of(catalog_.sources(), [](const auto& source) { return source->counts().trimmed_blocks > 0; });
    if (trimmed) log::error("the index passed {} GiB and forgot blocks", catalog_.limits().max_index_bytes >> 30);
    const std::uint64_t damaged = input_->totals().damaged_lines;
    if (damaged > 0) log::error("damaged lines: {} of {}; the others were read", damaged, input_->totals().lines);
    return !trimmed && damaged == 0;
  }

  const ReplayOptions& options_;
  Catalog catalog_;
  Timeline timeline_;
  ProgressTimer progress_timer_;
  MissingFacts missing_facts_;
  PrefixPrinter printer_;
  std::optional<LineReader> queries_;
  std::optional<PrefixHistory> history_;
  std::optional<LogInput> input_;
  std::optional<Republisher> republisher_;
  std::optional<LogState> state_;
};

}  // namespace

int replay(const ReplayOptions& options) { return Replay(options).run(); }

}  // namespace kvatlas::logs
