// Answers /v1/models and /v1/models/ID with every model and adapter of the request's routing group. The cards are those
// of one worker for each model, and minimal ones for what those workers do not list.

#include <fmt/core.h>

#include <algorithm>
#include <list>

#include "proxy/proxy.hpp"
#include "routing/openai/model_cards.hpp"

namespace kvatlas {
namespace {

constexpr Duration card_timeout = std::chrono::seconds(2);

ModelCard minimal_card(const std::string& id, std::string_view parent_json) {
  return {.id = id,
          .json = fmt::format(R"({{"id":{},"object":"model","created":0,"owned_by":"kvatlas","parent":{}}})",
                              json_string(id), parent_json)};
}

void add_other_names(const FleetPool& pool, const std::string& model, std::vector<ModelCard>& cards) {
  NameSet aliases;
  NameSet adapters;
  const FleetSource* previous = nullptr;
  for (const FleetSource* source : pool.by_key) {
    // The ranks of a worker have the same lists, which may be long.
    if (previous != nullptr && previous->key().worker == source->key().worker && previous->models == source->models)
      continue;
    previous = source;
    if (source->models && !source->serves_other_model())
      aliases.insert(source->models->names.begin(), source->models->names.end());
    adapters.merge(source->adapters());
  }
  aliases.erase(model);
  for (const std::string& alias : aliases) cards.push_back(minimal_card(alias, "null"));
  for (const std::string& adapter : adapters) cards.push_back(minimal_card(adapter, json_string(model)));
}

http::Task<> fetch_cards(http::Client& client, const FleetSource& source, std::string_view authorization,
                         http::Reply& reply) {
  http::ClientRequest request{"GET", source.engine->models_path};
  if (!authorization.empty()) request.headers.push_back({"authorization", authorization});
  reply = co_await client.fetch(source.server->address, request, card_timeout);
}

void answer(http::Exchange& exchange, std::vector<ModelCard> cards, const std::list<http::Reply>& replies) {
  for (const http::Reply& reply : replies) {
    if (reply.status == 401 || reply.status == 403) return exchange.reply(reply.status, http::json_type, reply.body);
    for (ModelCard& card : read_model_cards(reply.body)) {
      const auto place = std::ranges::find(cards, card.id, &ModelCard::id);
      if (place != cards.end()) *place = std::move(card);
    }
  }
  constexpr std::string_view prefix = "/v1/models/";
  if (const std::string_view path = exchange.request().path; path.size() > prefix.size()) {
    const std::string id = http::percent_decode(path.substr(prefix.size()));
    if (const ModelCard* card = find_card(cards, id)) return exchange.reply(200, http::json_type, card->json);
    return exchange.reply_error(404, fmt::format("no worker serves the model \"{}\"", id));
  }
  std::string list;
  for (const ModelCard& card : cards) list.append(list.empty() ? "" : ",").append(card.json);
  exchange.reply(200, http::json_type, fmt::format(R"({{"object":"list","data":[{}]}})", list));
}

}  // namespace

http::Task<> Proxy::list_models(http::Exchange& exchange) {
  const std::string_view routing_group = front_.read_tenant(exchange.request()).group_or("default");
  const auto view = front_.planner.fleet().view();
  std::vector<ModelCard> cards;
  std::list<http::Reply> replies;
  http::TaskGroup fetches(exchange.loop());
  if (const auto group = view->groups.find(routing_group); group != view->groups.end()) {
    for (const auto& [model, pool] : group->second) {
      cards.push_back(minimal_card(model, "null"));
      add_other_names(*pool, model, cards);
      const auto usable = [](const FleetSource& source) { return source.server && source.in_service(); };
      if (const auto source = std::ranges::find_if(pool->sources, usable); source != pool->sources.end()) {
        fetches.spawn(fetch_cards(front_.client_for(exchange), *source, engine_authorization(exchange.request()),
                                  replies.emplace_back()));
      }
    }
  }
  co_await fetches.join();
  answer(exchange, std::move(cards), replies);
  count_reply(exchange);
}

}  // namespace kvatlas
