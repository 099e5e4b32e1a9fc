#include "feeds/zmq_feed.hpp"

#include <algorithm>
#include <future>
#include <utility>

#include "base/executor.hpp"
#include "base/log.hpp"
#include "events/block_hashing.hpp"
#include "transport/zmq/engine_reader.hpp"
#include "zmq_sources.hpp"

namespace kvatlas {
namespace {

constexpr auto checkpoint_wait = std::chrono::seconds(5);

}  // namespace

/// One thread, and the workers that it reads.
class ZmqFeed::Lane {
 public:
  struct Entry {
    std::unique_ptr<ZmqSources> sources;
    EngineFollower* follower = nullptr;
    /// It was discovered by its topic.
    bool heard = false;
  };

  Lane(Catalog& catalog, const SyncOptions& options)
      : reader(options.forget_after), catalog_(catalog), options_(options) {
    thread_.post_or_throw([this] { run(); });
  }

  ~Lane() {
    call([this] { stopping_ = true; });
    thread_.close();
  }

  /// Runs `work` on the lane's thread, which alone touches the reader and the entries.
  template <typename Work>
  std::invoke_result_t<Work> call(Work work) {
    // The task stays here, so that an exception in it is freed by the thread that handles it.
    std::packaged_task<std::invoke_result_t<Work>()> task(std::move(work));
    const auto done = std::make_shared<std::promise<void>>();
    const auto finished = done->get_future();
    {
      const std::lock_guard lock(mutex_);
      tasks_.emplace_back([&task, done] {
        task();
        done->set_value();
      });
    }
    reader.wake();
    finished.wait();
    return task.get_future().get();
  }

  Entry& add(const ZmqWorker& worker, bool await_checkpoint) {
    validate(worker.key);
    validate(SourceInfo{.block_size = worker.engine.block_size, .url = worker.url});
    const auto old = entries.find(worker.key);
    if (old != entries.end()) {
      ZmqSources& sources = *old->second.sources;
      if (sources.worker.address == worker.address && sources.worker.engine == worker.engine &&
          !sources.first().closed()) {
        sources.worker.url = worker.url;
        old->second.heard = false;
        old->second.follower->report(Clock::now());
        return old->second;
      }
    }
    // The old one goes last, so that a refusal changes nothing and a bound socket stays open.
    Entry entry{std::make_unique<ZmqSources>(catalog_, options_, worker)};
    entry.follower = &reader.add(worker.key, worker.address, worker.engine,
                                 std::bind_front(&ZmqSources::update, entry.sources.get()));
    try {
      entry.sources->open();
    } catch (...) {
      reader.remove(*entry.follower);
      throw;
    }
    if (old != entries.end()) erase(old);
    if (await_checkpoint) entry.follower->await_checkpoint(Clock::now() + checkpoint_wait);
    entry.follower->report(Clock::now());
    return entries[worker.key] = std::move(entry);
  }

  void remove(const SourceKey& key) {
    auto found = entries.find(key);
    SourceKey first_rank = key;
    first_rank.dp_rank = 0;
    for (auto other = entries.lower_bound(first_rank); found == entries.end() && other != entries.end(); ++other) {
      if (other->first.worker != key.worker) break;
      if (other->second.sources->has_source(key)) found = other;
    }
    if (found != entries.end()) erase(found);
  }

  void erase_key(const SourceKey& key) {
    if (const auto found = entries.find(key); found != entries.end()) erase(found);
  }

  void discover(const ZmqWorker& worker) {
    const auto known = catalog_.find(worker.key);
    if (entries.contains(worker.key) || (known && known->feed() == FeedKind::zmq)) return;
    try {
      add(worker, false).heard = true;
    } catch (const std::exception& error) {
      if (std::exchange(last_refusal_, error.what()) != error.what()) {
        log::warn("an engine on {} is left out: {}", worker.address.endpoint, error.what());
      }
    }
  }

  // The reader calls into the entries, so it is destroyed first.
  std::map<SourceKey, Entry> entries;
  EngineReader reader;

 private:
  std::map<SourceKey, Entry>::iterator erase(std::map<SourceKey, Entry>::iterator entry) {
    reader.remove(*entry->second.follower);
    return entries.erase(entry);
  }

  void forget_departed() {
    for (auto at = entries.begin(); at != entries.end();) {
      const Entry& entry = at->second;
      const bool departed = entry.heard && entry.follower->link.given_up && entry.sources->first().closed();
      at = departed ? erase(at) : std::next(at);
    }
  }

  void run() {
    for (Time next_sweep; !stopping_;) {
      try {
        reader.run();
      } catch (const std::exception& error) {
        log::error("reading engine events: {}", error.what());
      }
      if (const Time now = Clock::now(); now >= next_sweep) {
        forget_departed();
        next_sweep = now + std::chrono::seconds(1);
      }
      std::unique_lock lock(mutex_);
      const auto tasks = std::exchange(tasks_, {});
      lock.unlock();
      for (const auto& task : tasks) task();
    }
  }

  Catalog& catalog_;
  const SyncOptions options_;
  std::string last_refusal_;
  bool stopping_ = false;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  Executor thread_{"kvatlas-zmq", 1, 1};
};

ZmqFeed::ZmqFeed(Catalog& catalog, const SyncOptions& options) : catalog_(catalog) {
  while (lanes_.size() < options.threads) lanes_.push_back(std::make_unique<Lane>(catalog, options));
}

ZmqFeed::~ZmqFeed() = default;

void ZmqFeed::add(const ZmqWorker& worker, bool await_checkpoint) {
  const std::lock_guard guard(add_mutex_);
  Lane& own = *lanes_[worker.address.bind ? 0 : hash_bytes(worker.key.worker) % lanes_.size()];
  own.call([&] { own.add(worker, await_checkpoint); });
  for (const auto& lane : lanes_) {
    if (lane.get() != &own) lane->call([&] { lane->erase_key(worker.key); });
  }
}

void ZmqFeed::remove(const SourceKey& key) {
  for (const auto& lane : lanes_) lane->call([&] { lane->remove(key); });
}

Feed::Status ZmqFeed::status() const {
  const auto is_recovering = [](const auto& source) {
    return source->feed() == FeedKind::zmq && source->vitals().state == SyncState::recovering;
  };
  return {.first_sync_done = std::ranges::none_of(catalog_.sources(), is_recovering)};
}

void ZmqFeed::listen(const std::string& endpoint, const EngineOptions& engine) {
  validate(SourceInfo{.block_size = engine.block_size});
  Lane& lane = *lanes_.front();
  const auto discover = [&lane, endpoint, engine](std::string_view worker, std::string_view model) {
    const std::string topic = fmt::format("kv@{}@{}", worker, model);
    lane.discover({{.model = std::string(model), .worker = std::string(worker)}, {endpoint, true, topic}, engine});
  };
  lane.call([&] { lane.reader.listen(endpoint, discover); });
}

std::vector<ZmqWorker> ZmqFeed::workers() const {
  std::vector<ZmqWorker> workers;
  for (const auto& lane : lanes_) {
    lane->call([&] {
      for (const auto& [key, entry] : lane->entries) workers.push_back(entry.sources->worker);
    });
  }
  std::ranges::sort(workers, {}, &ZmqWorker::key);
  return workers;
}

std::string ZmqFeed::checkpoint(const SourceKey& key) const {
  std::function<std::string()> encode;
  for (const auto& lane : lanes_) {
    lane->call([&] {
      const auto found = lane->entries.find(key);
      if (found == lane->entries.end()) return;
      const CatalogSource& source = found->second.sources->first();
      if (source.closed() || source.vitals().state == SyncState::trimmed) return;
      encode = found->second.follower->begin_checkpoint(source.begin_dump());
    });
  }
  return encode ? encode() : "";
}

bool ZmqFeed::restore(const SourceKey& key, std::string_view checkpoint) {
  return std::ranges::any_of(lanes_, [&](const auto& lane) {
    return lane->call([&] {
      const auto found = lane->entries.find(key);
      return found != lane->entries.end() && found->second.follower->restore(checkpoint, CheckpointOrigin::sibling);
    });
  });
}

}  // namespace kvatlas
