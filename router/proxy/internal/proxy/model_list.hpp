// The workers' /v1/models, and the proxy's own.
#pragma once

#include <memory>
#include <string>
#include <vector>

namespace kvatlas::http {
class Exchange;
}

namespace kvatlas::proxy {

struct Context;

struct ModelCard {
  std::string id;
  /// Where its weights are from, and the model that it adapts; each empty if it is not given.
  std::string root;
  std::string parent;
  std::string json;
};

/// Empty if the body is no list of models.
std::vector<ModelCard> read_model_cards(const std::string& body);

/// The adapters among the cards of an engine that serves `model`. Further names for the model itself are left out.
std::vector<std::string> adapter_names(const std::vector<ModelCard>& cards, std::string_view model);

/// Answers /v1/models or /v1/models/ID with every model and adapter of the request's routing group. The cards are
/// those of one worker for each model, and minimal ones for what those workers do not list.
void list_models(Context& context, const std::shared_ptr<http::Exchange>& exchange);

}  // namespace kvatlas::proxy
