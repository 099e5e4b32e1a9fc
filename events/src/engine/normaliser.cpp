#include "events/engine/normaliser.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "base/decode_error.hpp"
#include "event_scope.hpp"
#include "events/block_hashing.hpp"
#include "extra_keys.hpp"
#include "recent_blocks.hpp"

namespace kvatlas {
namespace {

using Type = EngineEvent::Type;

constexpr std::uint32_t max_group_blocks = NormaliserState::max_group_blocks;
/// The most blocks that a batch may come to, since a few bytes can name a block that spans many.
constexpr std::size_t max_batch_blocks = std::size_t{1} << 24;

// An offloaded block that spans several has one name, which is that of its last. The others get names made from it.
BlockName name_in_group(BlockName name, std::uint32_t place, std::uint32_t group_blocks) {
  if (place + 1 == group_blocks) return name;
  return name_of(sequence_hash(static_cast<SequenceHash>(name), LocalHash{place}));
}

// Reads {"prefill": ..., "host": ..., "disk": ...}. Whatever is not a rate counts as not measured.
Rates read_rates(std::string_view packed) {
  Rates rates;
  MsgpackReader reader(packed);
  for (std::uint32_t pairs = reader.map().value_or(0); pairs > 0; --pairs) {
    const auto key = reader.string();
    if (!key) reader.skip();
    const auto number = reader.number();
    if (!number) reader.skip();
    const float rate = number > 0 && number < std::numeric_limits<float>::max() ? static_cast<float>(*number) : 0;
    if (key == "prefill") rates.prefill_tokens_per_s = rate;
    if (key == "host") rates.host_tokens_per_s = rate;
    if (key == "disk") rates.disk_tokens_per_s = rate;
  }
  return rates;
}

// Scratch space. It is shared by all the normalisers of a thread, so that it stays in the processor's cache.
struct Buffers {
  EngineEventDecoder decoder;
  ExtraKeys extra_keys;
  std::vector<LocalHash> locals;
  std::vector<std::uint64_t> block_keys;
};

}  // namespace

class Normaliser::Impl {
 public:
  explicit Impl(const EngineOptions& options) : options_(options) {
    if (options.block_size != 0) check_block_size(options.block_size);
  }

  void read(std::string_view payload, EventBatch& out) {
    state.resume_points.count_copies(options_.counts_copies());
    const auto announce_resume_points = [&] {
      if (ResumePoints* points = hybrid()) points->flush(block_size(), out);
    };
    try {
      read_events(payload, out);
    } catch (const DecodeError&) {
      announce_resume_points();
      throw;
    }
    announce_resume_points();
  }

  std::uint32_t block_size() const { return options_.block_size != 0 ? options_.block_size : state.engine_block_size; }

  void forget_blocks() {
    state.keyed_blocks.clear();
    state.resume_points.cleared();
    recent_ = {};
  }

  NormaliserState state;
  SkipCounts skipped;
  std::uint64_t clears = 0;

 private:
  /// Null unless the model has sliding-window or Mamba groups. It must then get each event that `out_` gets.
  ResumePoints* hybrid() { return state.resume_points.active() ? &state.resume_points : nullptr; }

  void read_events(std::string_view payload, EventBatch& out) {
    static thread_local Buffers buffers;
    buffers_ = &buffers;
    out_ = &out;
    const std::size_t most_blocks = out.block_count() + max_batch_blocks;
    MsgpackReader reader(payload);
    for (std::uint32_t left = open_batch(reader); left-- > 0;) {
      const std::string_view start = reader.rest();
      const EngineEvent& event = buffers.decoder.read(reader);
      const auto tier = tier_of_medium(event.medium);
      const std::uint32_t widest = tier > Tier::device ? std::max(group_of(*tier), span_of(event)) : 1;
      if (out.block_count() + event.names.size() * std::min(widest, max_group_blocks) > most_blocks) {
        throw DecodeError(fmt::format("the batch names more than {} blocks", max_batch_blocks));
      }
      if (const auto reason = apply(event, tier)) {
        skipped.add(*reason);
      } else if (event.type == Type::removed && widest == 1 && hybrid() == nullptr) {
        left -= read_like_removals(reader.since(start), event.packed_names, *tier, left, reader);
      }
    }
  }

  std::uint32_t& group_of(Tier tier) { return state.group_blocks[static_cast<std::size_t>(tier)]; }

  // How many of the source's blocks each block of the event spans; 0 if it is no whole number.
  std::uint32_t span_of(const EngineEvent& event) const {
    const std::uint32_t size = block_size();
    if (size == 0 || event.block_size == 0) return 1;
    return event.block_size % size == 0 ? event.block_size / size : 0;
  }

  std::optional<Skip> apply(const EngineEvent& event, std::optional<Tier> tier) {
    if (event.type == Type::unknown) return Skip::unknown_event;
    if (event.type == Type::cleared) {
      clear();
      return std::nullopt;
    }
    if (event.malformed) return Skip::malformed_event;
    if (!event.packed_rates.empty()) {
      state.rates = read_rates(event.packed_rates);
      if (event.names.empty()) return std::nullopt;
    }
    if (!tier) return Skip::unknown_medium;
    if (event.locality == "REMOTE" || (description_of(options_.kind).owners_are_remote && !event.owner.empty())) {
      return Skip::other_owner;
    }
    if (!in_full_attention_group(event, *tier, state)) return apply_to_other_group(event, *tier);
    // An event that says nothing of groups, as some connectors' do, is about every layer of the model.
    ResumePoints* const of_every_group = event.group || !event.group_kind.empty() ? nullptr : hybrid();
    if (event.type == Type::stored) {
      const auto reason = store(event, *tier);
      if (!reason && of_every_group != nullptr) {
        of_every_group->group_stored(*tier, ResumePoints::every_group, event.names);
      }
      return reason;
    }
    remove(event.names, *tier);
    if (of_every_group != nullptr) of_every_group->group_removed(*tier, ResumePoints::every_group, event.names);
    return std::nullopt;
  }

  // These groups leave blocks out of their stores, so the tokens cannot be paired with the names, and are not read.
  std::optional<Skip> apply_to_other_group(const EngineEvent& event, Tier tier) {
    if (!event.group || *event.group >= NormaliserState::max_cache_groups) return Skip::other_cache_group;
    ResumePoints& points = state.resume_points;
    if (auto group = window_or_state_group(event); group && group->block_size <= max_block_size) {
      // The engine's first batch may have begun with the full-attention group.
      if (!points.active()) out_->play(points);
      if (tier != Tier::device) group->block_size = 0;
      points.follow(*event.group, *group);
    }
    if (!points.follows(*event.group)) return Skip::other_cache_group;
    if (event.type == Type::removed) {
      points.group_removed(tier, *event.group, event.names);
      return std::nullopt;
    }
    // vLLM's offloading connector announces each chunk of a window by its last name alone, and gives no size. A chunk
    // is then as long as those of the full-attention group, whose events list their blocks.
    if (tier != Tier::device && (event.block_size != 0 || event.names.size() > 1) && event.group_kind != "mamba") {
      smallest_offload_ = 1;
    }
    if (tier != Tier::device && smallest_offload_ != 0) points.set_offload_span(smallest_offload_);
    points.group_stored(tier, *event.group, event.names);
    return std::nullopt;
  }

  void clear() {
    ++clears;
    if (!description_of(options_.kind).clears_only_device) {
      out_->cleared();
      return forget_blocks();
    }
    out_->cleared_tier(Tier::device);
    state.resume_points.cleared_tier(Tier::device);
    recent_ = {};
    for (auto& [name, keyed] : state.keyed_blocks) keyed.copies[static_cast<std::size_t>(Tier::device)] = 0;
    std::erase_if(state.keyed_blocks, [](const auto& entry) { return std::ranges::max(entry.second.copies) == 0; });
  }

  void remove(std::span<const BlockName> names, Tier tier) {
    const std::uint32_t group = group_of(tier);
    const std::span<BlockName> removed = out_->add_removed(tier, names.size() * group);
    BlockName* slot = removed.data();
    for (const BlockName name : names) {
      for (std::uint32_t place = group; place-- > 0;) *slot++ = name_in_group(name, place, group);
      if (!state.keyed_blocks.empty()) release_keyed(name, tier);
    }
    if (ResumePoints* points = hybrid()) points->removed(tier, removed);
  }

  // vLLM evicts thousands of blocks in events that differ only in their one 64-bit hash. Those that follow `packed`
  // are recognised by their bytes. Returns how many it consumed.
  std::uint32_t read_like_removals(std::string_view packed, std::string_view packed_names, Tier tier,
                                   std::uint32_t most, MsgpackReader& reader) {
    const auto is_64_bits = [](char tag) { return tag == '\xcf' || tag == '\xd3'; };
    if (packed_names.size() != 10 || packed_names[0] != '\x91' || !is_64_bits(packed_names[1])) return 0;
    const std::string_view head = packed.substr(0, packed_names.data() + 1 - packed.data());
    const std::string_view tail = packed.substr(head.size() + 9);
    std::uint32_t count = 0;
    for (std::string_view rest = reader.rest(); count < most && rest.size() >= packed.size(); ++count) {
      if (!rest.starts_with(head) || !is_64_bits(rest[head.size()]) || !rest.substr(head.size() + 9).starts_with(tail))
        break;
      rest.remove_prefix(packed.size());
    }
    for (BlockName& name : out_->add_removed(tier, count)) {
      name = BlockName{MsgpackReader(reader.take(packed.size()).substr(head.size() + 1)).big_endian<std::uint64_t>()};
      if (!state.keyed_blocks.empty()) release_keyed(name, tier);
    }
    return count;
  }

  std::optional<Skip> store(const EngineEvent& event, Tier tier) {
    if (event.names.empty()) return event.tokens.empty() ? std::nullopt : std::optional(Skip::token_count);
    const bool by_name =
        event.tokens.empty() && (tier != Tier::device || description_of(options_.kind).onboards_by_name);
    if (!by_name && (event.tokens.empty() || event.tokens.size() != event.names.size() * event.block_size)) {
      return Skip::token_count;
    }
    if (event.block_size > max_block_size) return Skip::other_block_size;
    if (tier == Tier::device) learn_block_size(event.block_size);
    const std::uint32_t span = span_of(event);
    if (span == 0 || span > (tier == Tier::device ? 1 : max_group_blocks) || (block_size() == 0 && !by_name)) {
      const bool partial =
          event.names.size() == 1 && event.block_size < std::min(block_size(), state.engine_block_size);
      return partial ? Skip::partial_block : Skip::other_block_size;
    }
    if (event.group) {
      if (!state.leading_group) state.leading_group = event.group;
      if (event.group != state.leading_group) return Skip::other_cache_group;
    }
    if (span > 1) group_of(tier) = span;
    if (tier != Tier::device) {
      const auto blocks = static_cast<std::uint32_t>(by_name ? span : event.names.size() * span);
      if (smallest_offload_ == 0 || blocks < smallest_offload_) smallest_offload_ = blocks;
    }
    if (by_name || lacks_its_keys(event, tier)) return store_by_name(event.names, tier, span);
    return store_tokens(event, tier, span);
  }

  // A smaller size is that of a partial block. So if a larger one comes, all that came before were partial.
  void learn_block_size(std::uint32_t size) {
    if (size <= state.engine_block_size) return;
    if (options_.block_size == 0 && state.engine_block_size != 0) {
      out_->cleared();
      forget_blocks();
      state.leading_group.reset();
      state.group_blocks.fill(1);
    }
    state.engine_block_size = size;
  }

  bool lacks_its_keys(const EngineEvent& event, Tier tier) const {
    return tier != Tier::device && event.packed_extra_keys.empty() && event.cache_salt.empty() &&
           std::any_of(event.names.begin(), event.names.end(),
                       [this](BlockName name) { return state.keyed_blocks.contains(name); });
  }

  std::optional<Skip> store_by_name(std::span<const BlockName> names, Tier tier, std::uint32_t span) {
    std::optional<Skip> reason;
    if (span == 1) {
      out_->stored_by_name(tier, names);
      if (ResumePoints* points = hybrid()) points->stored_by_name(tier, names);
    }
    for (const BlockName& name : names) {
      if (span > 1) {
        std::optional<BlockName> parent;
        buffers_->locals.resize(span);
        if (!recent_.chain(name, buffers_->locals, parent)) {
          reason = Skip::unknown_offloaded_block;
          continue;
        }
        add_blocks(tier, parent, {&name, 1}, span);
      }
      if (const auto keyed = state.keyed_blocks.find(name); keyed != state.keyed_blocks.end()) {
        hold_keyed(keyed->second, tier);
      }
    }
    return reason;
  }

  std::optional<Skip> store_tokens(const EngineEvent& event, Tier tier, std::uint32_t span) {
    if (event.has_lora_id && event.lora_name.empty()) return Skip::unnamed_adapter;
    ExtraKeys& extra = buffers_->extra_keys;
    if (!extra.read(event)) return Skip::malformed_event;

    const std::string_view salt = event.cache_salt.empty() ? extra.salt() : event.cache_salt;
    HashSeed seed = hash_seed(event.lora_name, salt);
    if (salt.empty() && event.parent && !state.keyed_blocks.empty()) {
      if (const auto parent = state.keyed_blocks.find(*event.parent); parent != state.keyed_blocks.end()) {
        seed = parent->second.seed;
      }
    }
    if (!description_of(options_.kind).repeats_salt && (seed != HashSeed::plain || !extra.keys().empty())) {
      if (state.keyed_blocks.size() + event.names.size() > NormaliserState::max_keyed_blocks)
        return Skip::keyed_block_limit;
      for (const BlockName name : event.names) {
        auto& keyed = state.keyed_blocks[name];
        keyed.seed = seed;
        hold_keyed(keyed, tier);
      }
    }

    buffers_->locals.resize(event.names.size() * span);
    hash_blocks(event.tokens.data(), block_size(), seed, buffers_->locals);
    hash_keyed_blocks(event, seed, span);
    const auto blocks = add_blocks(tier, event.parent, event.names, span);
    if (tier == Tier::device && description_of(options_.kind).offloads_by_name) recent_.add(event.parent, blocks);
    return std::nullopt;
  }

  void hash_keyed_blocks(const EngineEvent& event, HashSeed seed, std::uint32_t span) {
    const auto& keys = buffers_->extra_keys.keys();
    for (auto key = keys.begin(); key != keys.end();) {
      const std::size_t block = key->block;
      buffers_->block_keys.clear();
      for (; key != keys.end() && key->block == block; ++key) buffers_->block_keys.push_back(key->hash);
      const std::size_t first = block * span;
      buffers_->locals[first] =
          local_hash(event.tokens.subspan(first * block_size(), block_size()), seed, buffers_->block_keys);
    }
  }

  std::span<const StoredBlock> add_blocks(Tier tier, std::optional<BlockName> parent, std::span<const BlockName> names,
                                          std::uint32_t span) {
    const std::span<StoredBlock> blocks = out_->add_stored(tier, parent, names.size() * span);
    const LocalHash* local = buffers_->locals.data();
    StoredBlock* slot = blocks.data();
    for (const BlockName name : names) {
      for (std::uint32_t place = 0; place < span; ++place) *slot++ = {name_in_group(name, place, span), *local++};
    }
    if (ResumePoints* points = hybrid()) points->stored(tier, parent, blocks);
    return blocks;
  }

  void hold_keyed(NormaliserState::KeyedBlock& keyed, Tier tier) const {
    std::uint32_t& copies = keyed.copies[static_cast<std::size_t>(tier)];
    copies = options_.counts_copies() ? copies + 1 : 1;
  }

  void release_keyed(BlockName name, Tier tier) {
    const auto found = state.keyed_blocks.find(name);
    if (found == state.keyed_blocks.end()) return;
    auto& copies = found->second.copies;
    if (auto& count = copies[static_cast<std::size_t>(tier)]; count > 0) --count;
    if (copies == std::array<std::uint32_t, tier_count>{}) state.keyed_blocks.erase(found);
  }

  const EngineOptions options_;
  RecentBlocks recent_;
  /// The fewest blocks that a lower tier has been seen to store as one chunk; 0 before its first store.
  std::uint32_t smallest_offload_ = 0;
  // Set for the length of read().
  Buffers* buffers_ = nullptr;
  EventBatch* out_ = nullptr;
};

Normaliser::Normaliser(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}
Normaliser::~Normaliser() = default;

void Normaliser::read(std::string_view payload, EventBatch& out) { impl_->read(payload, out); }

void Normaliser::describe(SourceInfo& info) const {
  if (impl_->block_size() != 0) info.block_size = impl_->block_size();
  info.group_blocks = impl_->state.group_blocks;
  info.needs_resume_points = impl_->state.resume_points.needed();
  info.rates = impl_->state.rates;
}

void Normaliser::forget_blocks() { impl_->forget_blocks(); }

void Normaliser::forget_engine() {
  impl_->forget_blocks();
  impl_->state = {};
}

const SkipCounts& Normaliser::skipped() const { return impl_->skipped; }
std::uint64_t Normaliser::clears() const { return impl_->clears; }
NormaliserState& Normaliser::state() { return impl_->state; }
const NormaliserState& Normaliser::state() const { return impl_->state; }

std::string Normaliser::problem() const {
  const NormaliserState& state = impl_->state;
  // A hybrid model may have groups with larger blocks beside the one that matches.
  if (state.engine_block_size != 0 && state.engine_block_size != impl_->block_size() && !state.leading_group) {
    return fmt::format(
        "the engine's block size is {0}, but the worker was given block size {1}, so its events are skipped; give it "
        "{0}, or no block size",
        state.engine_block_size, impl_->block_size());
  }
  return {};
}

}  // namespace kvatlas
