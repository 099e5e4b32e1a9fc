// Follows some prompts through a replay, and notes each change in how much of them a source holds.
#pragma once

#include "indexer/sync_options.hpp"
#include "keyed_prefix.hpp"
#include "log/replay.hpp"

namespace kvatlas::logs {

struct PrefixChange {
  /// Which prompt, from 1.
  std::size_t prefix = 0;
  SourceKey source;
  /// stored, removed, snapshot, or left.
  std::string_view change;
  /// The tokens that match afterwards, as /query gives them for gpu, cpu and disk.
  std::array<std::uint64_t, tier_count> tokens{};
};

class PrefixHistory final : public SyncObserver {
 public:
  /// `options.prefixes` is token ids separated by commas, a request record's prefix hash, or a file with one /query
  /// body a line, in which the model may be left out. Throws std::invalid_argument for a bad one. The catalog must
  /// outlive this object.
  PrefixHistory(const Catalog& catalog, const ReplayOptions& options, std::function<void(const PrefixChange&)> report);

  /// Whether a prefix hash was given, and no chain of blocks has matched it so far.
  bool is_searching() const { return sought_.has_value(); }

  void described(const CatalogSource& source) override { compare(source, "removed"); }
  void applied(const CatalogSource& source, const EventBatch& events) override;
  void gap(const CatalogSource&) override {}
  void replaced(const CatalogSource& source) override;
  void closed(const CatalogSource& source, bool) override { compare(source, "left"); }

 private:
  using Tokens = std::array<std::uint64_t, tier_count>;
  struct Prefix {
    /// An empty model matches every model.
    std::string model;
    std::string routing_group;
    HashSeed seed = HashSeed::plain;
    std::vector<Token> tokens;
    /// Used if there are no tokens.
    std::vector<LocalHash> hashes;
    std::map<SourceId, Tokens> held;
  };

  void add(std::string_view body);
  void adopt_if_found();
  Tokens match(const Prefix& prefix, const CatalogSource& source) const;
  void compare(const CatalogSource& source, std::string_view change);

  const Catalog& catalog_;
  const std::function<void(const PrefixChange&)> report_;
  std::vector<Prefix> prefixes_;
  std::optional<KeyedPrefix> sought_;
};

}  // namespace kvatlas::logs
