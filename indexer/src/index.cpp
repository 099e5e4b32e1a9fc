#include <kvatlas/indexer/index.hpp>

#include <algorithm>
#include <list>
#include <mutex>
#include <stdexcept>

#include "events/block_hashing.hpp"
#include "indexer/source_access.hpp"
#include "source_blocks.hpp"

namespace kvatlas {
namespace {

/// Every source of an index is one of these.
class EditableSource : public Index::Source {
 public:
  virtual void edit(const std::function<void(Resolver&)>& change) = 0;
  virtual Dump begin_dump() const = 0;
};

}  // namespace

void edit_source(Index::Source& source, const std::function<void(Resolver&)>& change) {
  dynamic_cast<EditableSource&>(source).edit(change);
}

Dump begin_dump(const Index::Source& source) { return dynamic_cast<const EditableSource&>(source).begin_dump(); }

struct Index::Shared {
  class Writer;
  class IndexedSource;

  RunTree tree;
  Arena name_arena;
  std::mutex writer_mutex;
  std::list<SourceBlocks> sources;
};

/// Owns one SourceBlocks, and holds the writer mutex during each use of it.
class Index::Shared::Writer final : public EventSink {
 public:
  Writer(Shared& shared, const SourceOptions& options) : shared_(shared) {
    const std::lock_guard guard(shared_.writer_mutex);
    source = shared_.sources.emplace(shared_.sources.end(), shared_.tree, shared_.name_arena, options);
  }
  ~Writer() override {
    const std::lock_guard guard(shared_.writer_mutex);
    shared_.sources.erase(source);
  }
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    const std::lock_guard guard(shared_.writer_mutex);
    source->stored(tier, parent, blocks);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    const std::lock_guard guard(shared_.writer_mutex);
    source->stored_by_name(tier, names);
  }
  void removed(Tier tier, std::span<const BlockName> names) override {
    const std::lock_guard guard(shared_.writer_mutex);
    source->removed(tier, names);
  }
  void cleared() override {
    const std::lock_guard guard(shared_.writer_mutex);
    source->cleared();
  }
  void cleared_tier(Tier tier) override {
    const std::lock_guard guard(shared_.writer_mutex);
    source->cleared_tier(tier);
  }

  std::list<SourceBlocks>::iterator source;

 private:
  Shared& shared_;
};

class Index::Shared::IndexedSource final : public EditableSource {
 public:
  IndexedSource(std::shared_ptr<Shared> shared, SourceId id, const SourceOptions& options)
      : shared_(std::move(shared)), options_(options), entry_{.id = id, .visible = true}, writer_(*shared_, options) {
    set_group_blocks(entry_.group_blocks);
  }

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    writer_.stored(tier, parent, blocks);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override { writer_.stored_by_name(tier, names); }
  void removed(Tier tier, std::span<const BlockName> names) override { writer_.removed(tier, names); }
  void cleared() override { writer_.cleared(); }
  void cleared_tier(Tier tier) override { writer_.cleared_tier(tier); }

  void edit(const std::function<void(Resolver&)>& change) override {
    const std::lock_guard guard(shared_->writer_mutex);
    change(*writer_.source);
  }

  void replace(const std::function<void(EventSink&)>& play) override {
    Writer other(*shared_, options_);
    play(other);
    const std::lock_guard guard(shared_->writer_mutex);
    // The running totals go on as they were: building a snapshot is not the cache's own traffic.
    add_totals(earlier_, *writer_.source, 1);
    add_totals(earlier_, *other.source, -std::uint64_t{1});
    shared_->tree.move_source(writer_.source->slot(), other.source->slot(), entry_);
    std::swap(writer_.source, other.source);
  }

  void dump(EventSink& sink) const override { begin_dump()(sink); }

  Dump begin_dump() const override {
    struct Pin {
      explicit Pin(std::shared_ptr<Shared> index) : shared(std::move(index)) {
        const std::lock_guard guard(shared->writer_mutex);
        shared->tree.memory().pin();
      }
      ~Pin() {
        const std::lock_guard guard(shared->writer_mutex);
        shared->tree.memory().unpin();
      }
      std::shared_ptr<Shared> shared;
    };
    const auto pin = std::make_shared<const Pin>(shared_);
    std::unique_lock lock(shared_->writer_mutex);
    auto finish = writer_.source->begin_dump();
    lock.unlock();
    return [finish = std::move(finish), pin = pin](EventSink& sink) mutable {
      EventBatch events;
      finish(events);
      pin.reset();
      events.play(sink);
    };
  }

  void set_group_blocks(const std::array<std::uint32_t, tier_count>& group_blocks) override {
    if (std::ranges::count(group_blocks, 0U) > 0) throw std::invalid_argument("a group of blocks cannot be empty");
    const std::lock_guard guard(shared_->writer_mutex);
    entry_.group_blocks = group_blocks;
    shared_->tree.move_source(writer_.source->slot(), writer_.source->slot(), entry_);
  }

  void set_needs_resume_points(const std::array<bool, tier_count>& tiers) override {
    const std::lock_guard guard(shared_->writer_mutex);
    entry_.needs_resume_points = tiers;
    shared_->tree.move_source(writer_.source->slot(), writer_.source->slot(), entry_);
  }

  SourceCounts counts() const override {
    const std::lock_guard guard(shared_->writer_mutex);
    const SourceBlocks& source = *writer_.source;
    SourceCounts counts = earlier_;
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      counts.blocks[tier] = source.held_blocks()[tier] - source.resume_points()[tier];
      counts.resume_points += source.resume_points()[tier];
    }
    counts.orphan_blocks = source.orphans().size();
    counts.digest = source.digest();
    add_totals(counts, source, 1);
    return counts;
  }

 private:
  static void add_totals(SourceCounts& counts, const SourceBlocks& source, std::uint64_t times) {
    const Resolver::Totals& totals = source.totals();
    counts.stored_blocks += times * totals.stored_blocks;
    counts.removed_blocks += times * totals.removed_blocks;
    counts.clears += times * totals.clears;
    counts.orphaned_blocks += times * totals.orphaned_blocks;
    counts.unknown_names += times * totals.unknown_names;
    counts.refused_stores += times * totals.refused_stores;
    counts.dropped_orphan_blocks += times * source.orphans().dropped();
    counts.trimmed_blocks += times * source.forgotten_blocks();
  }

  std::shared_ptr<Shared> shared_;
  SourceOptions options_;
  RunTree::SourceEntry entry_;
  SourceCounts earlier_;
  Writer writer_;
};

Index::Index() : shared_(std::make_shared<Shared>()) {}

std::unique_ptr<Index::Source> Index::add_source(SourceId id, const SourceOptions& options) {
  return std::make_unique<Shared::IndexedSource>(shared_, id, options);
}

void Index::match(std::span<const LocalHash> hashes, std::vector<Match>& matches) const {
  shared_->tree.match(hashes, matches);
}

void Index::match(std::span<const Token> tokens, std::uint32_t block_size, HashSeed seed,
                  std::vector<Match>& matches) const {
  check_block_size(block_size);
  // Hashing costs far more than a walk, and must not happen under the lock. So hash a little, walk, and double that
  // while some source holds all of it.
  constexpr std::size_t first_tokens = 1024;
  const std::size_t blocks = tokens.size() / block_size;
  thread_local std::vector<LocalHash> hashes;
  hashes.clear();
  do {
    const std::size_t done = hashes.size();
    hashes.resize(std::min(blocks, std::max(2 * done, first_tokens / block_size + 1)));
    hash_blocks(tokens.data() + done * block_size, block_size, seed, std::span(hashes).subspan(done));
  } while (shared_->tree.match(hashes, matches) && hashes.size() < blocks);
}

std::size_t Index::memory_bytes() const {
  const std::lock_guard guard(shared_->writer_mutex);
  std::size_t bytes = shared_->tree.memory_bytes();
  for (const SourceBlocks& source : shared_->sources) bytes += source.memory_bytes();
  return bytes;
}

void Index::forget_coldest(double share) {
  if (!(share > 0)) return;
  share = std::min(share, 1.0);
  const std::lock_guard guard(shared_->writer_mutex);
  std::vector<SourceBlocks::Warmth> warmths;
  for (const SourceBlocks& source : shared_->sources) source.list_warmth(warmths);
  SourceBlocks::Warmth limit = 0;
  if (!warmths.empty()) {
    const auto last = warmths.begin() + static_cast<std::ptrdiff_t>(share * static_cast<double>(warmths.size() - 1));
    std::nth_element(warmths.begin(), last, warmths.end());
    limit = *last;
  }
  for (SourceBlocks& source : shared_->sources) source.forget_cold(limit, share);
}

}  // namespace kvatlas
