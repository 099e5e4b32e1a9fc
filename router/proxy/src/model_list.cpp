#include "proxy/model_list.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>

#include "context.hpp"

namespace kvatlas::proxy {
namespace {

constexpr Duration card_timeout = std::chrono::seconds(2);

const ModelCard* find_card(const std::vector<ModelCard>& cards, std::string_view id) {
  const auto place = std::ranges::find(cards, id, &ModelCard::id);
  return place == cards.end() ? nullptr : &*place;
}

class Listing {
 public:
  Listing(Context& context, std::shared_ptr<http::Exchange> exchange)
      : context_(context), exchange_(std::move(exchange)) {}
  ~Listing() {
    if (exchange_->status() != 0) context_.count_reply(exchange_->status());
  }

  void start() {
    const auto view = context_.dispatcher.fleet().view();
    const auto group = view->groups.find(context_.routing_group(exchange_->request()));
    if (group != view->groups.end()) {
      for (const auto& [model, team] : group->second) add(model, team);
    }
    if (calls_.empty()) reply();
  }

 private:
  void add(const std::string& model, const Team& team) {
    add_minimal(model, "null");
    for (const std::string& adapter : team.adapters) add_minimal(adapter, json_string(model));
    const auto member = std::ranges::find_if(team.members, [](const Member& m) { return m.address && m.in_service(); });
    if (member == team.members.end()) return;
    http::ClientRequest request{"GET", "/v1/models"};
    const std::string_view authorization = context_.engine_authorization(exchange_->request());
    if (!authorization.empty()) request.headers.push_back({"authorization", authorization});
    calls_.push_back(
        context_.client_for(*exchange_)
            .fetch(*member->address, request, card_timeout, [this](const http::Reply& reply) { on_reply(reply); }));
  }

  void add_minimal(const std::string& id, std::string_view parent_json) {
    cards_.push_back(
        {.id = id,
         .json = fmt::format(R"({{"id":{},"object":"model","created":0,"owned_by":"kvatlas","parent":{}}})",
                             json_string(id), parent_json)});
  }

  void on_reply(const http::Reply& answer) {
    if (answer.status == 401 || answer.status == 403) {
      return exchange_->reply(answer.status, http::json_type, answer.body);
    }
    for (ModelCard& card : read_model_cards(answer.body)) {
      const auto place = std::ranges::find(cards_, card.id, &ModelCard::id);
      if (place != cards_.end()) *place = std::move(card);
    }
    if (++answers_ == calls_.size()) reply();
  }

  void reply() {
    constexpr std::string_view prefix = "/v1/models/";
    const std::string_view path = exchange_->request().path;
    if (path.size() > prefix.size()) {
      const std::string id = http::percent_decode(path.substr(prefix.size()));
      if (const ModelCard* card = find_card(cards_, id)) return exchange_->reply(200, http::json_type, card->json);
      return exchange_->reply_error(404, fmt::format("no worker serves the model \"{}\"", id));
    }
    std::string list;
    for (const ModelCard& card : cards_) list.append(list.empty() ? "" : ",").append(card.json);
    exchange_->reply(200, http::json_type, fmt::format(R"({{"object":"list","data":[{}]}})", list));
  }

  Context& context_;
  std::shared_ptr<http::Exchange> exchange_;
  std::vector<ModelCard> cards_;
  std::size_t answers_ = 0;
  std::vector<std::unique_ptr<http::Call>> calls_;
};

}  // namespace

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
    ModelCard card{text("id"), text("root"), text("parent"), simdjson::minify(entry)};
    if (!card.id.empty()) cards.push_back(std::move(card));
  }
  return cards;
}

std::vector<std::string> adapter_names(const std::vector<ModelCard>& cards, std::string_view model) {
  const ModelCard* base = find_card(cards, model);
  std::vector<std::string> names;
  for (const ModelCard& card : cards) {
    const bool other_weights = base != nullptr && (card.root.empty() || card.root != base->root);
    if (card.id != model && (!card.parent.empty() || other_weights)) names.push_back(card.id);
  }
  return names;
}

void list_models(Context& context, const std::shared_ptr<http::Exchange>& exchange) {
  const auto listing = std::make_shared<Listing>(context, exchange);
  exchange->on_hang_up([listing] {});
  listing->start();
}

}  // namespace kvatlas::proxy
