#include "routing/openai/model_cards.hpp"

#include <simdjson.h>

#include <algorithm>

namespace kvatlas {

const ModelCard* find_card(const std::vector<ModelCard>& cards, std::string_view id) {
  const auto place = std::ranges::find(cards, id, &ModelCard::id);
  return place == cards.end() ? nullptr : &*place;
}

std::vector<ModelCard> read_model_cards(const std::string& body) {
  simdjson::dom::parser parser;
  simdjson::dom::array list;
  std::vector<ModelCard> cards;
  if (parser.parse(body)["data"].get(list) != simdjson::SUCCESS) return cards;
  for (const simdjson::dom::element entry : list) {
    const auto text = [&](const char* key) {
      std::string_view value;
      return entry[key].get(value) == simdjson::SUCCESS ? std::string(value) : std::string();
    };
    ModelCard card{text("id"), text("root"), text("parent"), text("owned_by"), 0, simdjson::minify(entry)};
    if (entry["max_model_len"].get(card.max_tokens) != simdjson::SUCCESS) card.max_tokens = 0;
    if (!card.id.empty()) cards.push_back(std::move(card));
  }
  return cards;
}

ServedModels served_models(const std::vector<ModelCard>& cards, std::string_view model) {
  const ModelCard* base = find_card(cards, model);
  ServedModels served{.owner = cards.front().owner, .max_tokens = (base != nullptr ? *base : cards.front()).max_tokens};
  for (const ModelCard& card : cards) {
    const bool other_weights = base != nullptr && (card.root.empty() || card.root != base->root);
    const bool is_adapter = card.id != model && (!card.parent.empty() || other_weights);
    (is_adapter ? served.adapters : served.names).insert(card.id);
  }
  return served;
}

}  // namespace kvatlas
