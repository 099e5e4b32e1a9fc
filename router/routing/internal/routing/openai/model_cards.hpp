// Reads an engine's reply to /v1/models.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

struct ModelCard {
  std::string id;
  /// Where its weights are from, and the model that it adapts; each empty if it is not given.
  std::string root;
  std::string parent;
  std::string json;
};

/// Empty if the body is no list of models.
std::vector<ModelCard> read_model_cards(const std::string& body);

/// Null if there is none.
const ModelCard* find_card(const std::vector<ModelCard>& cards, std::string_view id);

/// The adapters among the cards of an engine that serves `model`. Further names for the model itself are left out.
std::vector<std::string> adapter_names(const std::vector<ModelCard>& cards, std::string_view model);

}  // namespace kvatlas
