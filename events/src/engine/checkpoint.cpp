#include "events/engine/checkpoint.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "base/decode_error.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::string_view magic = "KVATLASR";
/// Version 2 adds the inferred prefixes, and version 3 a hybrid model's other cache groups. The lowest version that can
/// hold the state is written, so that as many releases as possible can read it.
constexpr std::uint64_t plain_version = 1;
constexpr std::uint64_t inferring_version = 2;
constexpr std::uint64_t latest_version = 3;
constexpr std::uint64_t none = ~std::uint64_t{0};
constexpr std::size_t word_bytes = sizeof(std::uint64_t);

enum class Record : std::uint8_t { root, chain, by_name, removed, cleared };

std::array<std::uint64_t, 3> option_words(const EngineOptions& options) {
  return {static_cast<std::uint64_t>(options.kind), options.block_size, options.counts_copies()};
}

class Writer final : public EventSink {
 public:
  template <typename... Values>
  void put(Values... values) {
    const std::array words{static_cast<std::uint64_t>(values)...};
    append(std::span(words));
  }

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    put(parent ? Record::chain : Record::root, tier, blocks.size());
    if (parent) put(*parent);
    append(blocks);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    put(Record::by_name, tier, names.size());
    append(names);
  }
  void removed(Tier tier, std::span<const BlockName> names) override {
    put(Record::removed, tier, names.size());
    append(names);
  }
  void cleared() override { put(Record::cleared, 0, 0); }

  void put_list(const auto& words) {
    put(words.size());
    append(std::span(words));
  }

  std::string bytes{magic};

 private:
  void append(auto span) { bytes.append(reinterpret_cast<const char*>(span.data()), span.size_bytes()); }
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  bool done() const { return rest_.empty(); }

  std::uint64_t word(std::uint64_t most = none) {
    std::uint64_t value = 0;
    fill(std::span(&value, 1));
    return checked(value, most);
  }
  std::uint32_t small(std::uint64_t most = ~std::uint32_t{0}) { return static_cast<std::uint32_t>(word(most)); }
  std::optional<std::uint32_t> small_or_none() {
    const std::uint64_t value = word();
    if (value == none) return std::nullopt;
    return static_cast<std::uint32_t>(checked(value, ~std::uint32_t{0}));
  }
  /// The length of a list, which cannot be more than the words that are left.
  std::size_t count() { return word(rest_.size() / word_bytes); }

  void fill(auto span) {
    checked(span.size_bytes(), rest_.size());
    if (!span.empty()) std::memcpy(span.data(), rest_.data(), span.size_bytes());
    rest_.remove_prefix(span.size_bytes());
  }

  template <typename Word>
  std::vector<Word> list() {
    std::vector<Word> words(count());
    fill(std::span(words));
    return words;
  }

  static std::uint64_t checked(std::uint64_t value, std::uint64_t most) {
    if (value > most) throw DecodeError("the checkpoint is damaged: a value is out of range");
    return value;
  }

 private:
  std::string_view rest_;
};

void write_normaliser(Writer& writer, const NormaliserState& state) {
  writer.put(state.engine_block_size, state.group_blocks[1], state.group_blocks[2],
             state.leading_group ? *state.leading_group : none);
  for (const auto* groups : {&state.full_attention_groups, &state.other_groups}) {
    writer.put(groups->count());
    for (std::size_t group = 0; group < groups->size(); ++group) {
      if ((*groups)[group]) writer.put(group);
    }
  }
  writer.put(state.keyed_blocks.size());
  for (const auto& [name, keyed] : state.keyed_blocks) {
    writer.put(name, keyed.seed, keyed.copies[0], keyed.copies[1], keyed.copies[2]);
  }
}

void read_normaliser(Reader& reader, NormaliserState& state) {
  state.engine_block_size = reader.small(max_block_size);
  for (const std::size_t tier : {1, 2}) {
    state.group_blocks[tier] = std::max(1U, reader.small(NormaliserState::max_group_blocks));
  }
  state.leading_group = reader.small_or_none();
  for (auto* groups : {&state.full_attention_groups, &state.other_groups}) {
    for (std::size_t left = reader.count(); left > 0; --left) groups->set(reader.word(groups->size() - 1));
  }
  for (std::size_t left = reader.count(); left > 0; --left) {
    auto& keyed = state.keyed_blocks[BlockName{reader.word()}];
    keyed.seed = HashSeed{reader.word()};
    for (std::uint32_t& copies : keyed.copies) copies = reader.small();
  }
}

void write_inferences(Writer& writer, const std::vector<Inference>& inferences) {
  writer.put(inferences.size());
  for (const Inference& inference : inferences) {
    writer.put_list(inference.prefix);
    writer.put(inference.name);
    writer.put_list(inference.children);
  }
}

std::vector<Inference> read_inferences(Reader& reader) {
  std::vector<Inference> inferences;
  for (std::size_t left = reader.count(); left > 0; --left) {
    inferences.push_back({reader.list<LocalHash>(), BlockName{reader.word()}, reader.list<BlockName>()});
    if (inferences.back().prefix.empty()) throw DecodeError("the checkpoint is damaged: an inferred prefix is empty");
  }
  return inferences;
}

void read_blocks(Reader& reader, EventBatch& blocks) {
  std::vector<BlockName> names;
  while (!reader.done()) {
    const auto record = static_cast<Record>(reader.word(static_cast<std::uint64_t>(Record::cleared)));
    const auto tier = static_cast<Tier>(reader.word(tier_count - 1));
    const std::size_t count = reader.count();
    if (record == Record::cleared) {
      blocks.cleared();
    } else if (record == Record::removed) {
      reader.fill(blocks.add_removed(tier, count));
    } else if (record == Record::by_name) {
      names.resize(count);
      reader.fill(std::span(names));
      blocks.stored_by_name(tier, names);
    } else {
      const auto parent = record == Record::chain ? std::optional(BlockName{reader.word()}) : std::nullopt;
      reader.fill(blocks.add_stored(tier, parent, count));
    }
  }
}

}  // namespace

std::function<std::string()> begin_checkpoint(const EngineOptions& options, const StreamPosition& position,
                                              const NormaliserState& normaliser, const InferredBlocks& inferred,
                                              std::function<void(EventSink&)> dump) {
  const std::vector<Inference> inferences = inferred.inferences();
  Writer writer;
  const bool hybrid = normaliser.resume_points.active();
  writer.put(hybrid ? latest_version : inferences.empty() ? plain_version : inferring_version);
  for (const std::uint64_t word : option_words(options)) writer.put(word);
  writer.put(position.next_sequence, position.complete, position.rank ? *position.rank : none,
             position.fingerprints.size());
  for (const std::uint64_t fingerprint : position.fingerprints) writer.put(fingerprint);
  write_normaliser(writer, normaliser);
  if (hybrid || !inferences.empty()) write_inferences(writer, inferences);
  if (hybrid) writer.put_list(normaliser.resume_points.save());
  std::optional<std::vector<BlockName>> left_out;
  if (!inferences.empty()) left_out = inferred.names();
  return [writer = std::move(writer), dump = std::move(dump), left_out = std::move(left_out)]() mutable {
    dump(writer);
    if (left_out) writer.removed(Tier::device, *left_out);
    writer.put(hash_bytes(writer.bytes));
    return std::move(writer.bytes);
  };
}

bool looks_like_checkpoint(std::string_view bytes) { return magic.starts_with(bytes.substr(0, magic.size())); }

Checkpoint decode_checkpoint(std::string_view bytes, const EngineOptions& options) {
  if (bytes.size() < magic.size() + 2 * word_bytes || !bytes.starts_with(magic)) {
    throw DecodeError("this is not a kvatlas checkpoint");
  }
  const std::string_view body = bytes.substr(0, bytes.size() - word_bytes);
  Reader reader(body.substr(magic.size()));
  const std::uint64_t version = reader.word();
  if (version < plain_version || version > latest_version) {
    throw DecodeError(
        fmt::format("the checkpoint has version {}, and this program reads up to version {}", version, latest_version));
  }
  if (Reader(bytes.substr(body.size())).word() != hash_bytes(body)) {
    throw DecodeError("the checkpoint is damaged: its checksum is wrong");
  }
  for (const std::uint64_t word : option_words(options)) {
    if (reader.word() != word) {
      throw DecodeError("the checkpoint was written for another engine kind, block size or way of counting copies");
    }
  }
  Checkpoint checkpoint;
  StreamPosition& position = checkpoint.position;
  position.next_sequence = reader.word();
  position.complete = reader.word(1) != 0;
  position.rank = reader.small_or_none();
  position.fingerprints.resize(
      reader.word(std::min<std::uint64_t>(StreamPosition::max_fingerprints, position.next_sequence)));
  if (position.fingerprints.empty()) throw DecodeError("the checkpoint is damaged: it names no batch");
  for (std::uint64_t& fingerprint : position.fingerprints) fingerprint = reader.word();
  read_normaliser(reader, checkpoint.normaliser);
  if (version > plain_version) checkpoint.inferences = read_inferences(reader);
  if (version > inferring_version) checkpoint.normaliser.resume_points.load(reader.list<std::uint64_t>());
  read_blocks(reader, checkpoint.blocks);
  return checkpoint;
}

}  // namespace kvatlas
