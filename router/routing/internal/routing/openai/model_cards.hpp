// Reads an engine's reply to /v1/models.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

struct ModelCard {
  std::string id;
  /// Where its weights are from, and the model that it adapts; each empty if it is not given.
  std::string root;
  std::string parent;
  std::string owner;
  /// 0 if it is not given.
  std::uint64_t max_tokens = 0;
  std::string json;
};

/// Empty if the body is no list of models.
std::vector<ModelCard> read_model_cards(const std::string& body);

/// Null if there is none.
const ModelCard* find_card(const std::vector<ModelCard>& cards, std::string_view id);

using NameSet = std::set<std::string, std::less<>>;

/// What one server says that it serves.
struct ServedModels {
  /// Every name of the base model.
  NameSet names;
  NameSet adapters;
  std::string owner;
  /// The longest prompt and reply together; 0 if it is unknown.
  std::uint64_t max_tokens = 0;

  friend bool operator==(const ServedModels&, const ServedModels&) = default;
};

/// Sorts the cards of a server that is expected to serve `model`. There must be at least one.
ServedModels served_models(const std::vector<ModelCard>& cards, std::string_view model);

}  // namespace kvatlas
