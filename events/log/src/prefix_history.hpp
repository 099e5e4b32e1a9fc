// Follows some prompts through a replay, and notes each change in how much of them a source holds.
#pragma once

#include "indexer/sync_options.hpp"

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
  /// `prefixes` is token ids separated by commas, or a file with one /query body a line, in which the model may be left
  /// out. Throws std::invalid_argument for a bad one. The catalog must outlive this object.
  PrefixHistory(const Catalog& catalog, const std::string& prefixes, std::function<void(const PrefixChange&)> report);

  void described(const CatalogSource& source) override { compare(source, "removed"); }
  void applied(const CatalogSource& source, const EventBatch&) override { compare(source, {}); }
  void gap(const CatalogSource&) override {}
  void replaced(const CatalogSource& source) override { compare(source, "snapshot"); }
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
  Tokens match(const Prefix& prefix, const CatalogSource& source) const;
  void compare(const CatalogSource& source, std::string_view change);

  const Catalog& catalog_;
  const std::function<void(const PrefixChange&)> report_;
  std::vector<Prefix> prefixes_;
};

}  // namespace kvatlas::logs
