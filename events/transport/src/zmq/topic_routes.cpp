#include "topic_routes.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas {
namespace {

constexpr std::size_t max_topic_bytes = 1024;
constexpr std::size_t max_known_topics = 65536;

bool names(std::string_view topic, const EngineFollower& follower) {
  if (!follower.address().topic.empty()) return topic == follower.address().topic;
  const auto named = parse_topic(topic);
  return topic == follower.key().worker || (named && named->worker == follower.key().worker);
}

bool is_of_other_model(std::string_view topic, const EngineFollower* follower) {
  const auto named = parse_topic(topic);
  return named && named->model != follower->key().model;
}

}  // namespace

void TopicRoutes::add(EngineFollower& follower) {
  if (!followers_.empty() && followers_.front()->key().worker != follower.key().worker) require_names();
  if (adopted_ && adopted_->worker != follower.key().worker && names(adopted_->topic, follower)) {
    for (EngineFollower* other : followers_) {
      if (other->key().worker == adopted_->worker) other->start_over();
    }
    adopted_.reset();
  }
  followers_.push_back(&follower);
  known_.clear();
}

void TopicRoutes::remove(EngineFollower& follower) {
  std::erase(followers_, &follower);
  known_.clear();
}

void TopicRoutes::peer_lost(int peer) {
  if (adopted_ && adopted_->peer == peer) adopted_->peer.reset();
  known_.clear();
}

std::vector<EngineFollower*> TopicRoutes::owners_of(const ZmqMessage& message) {
  std::vector<EngineFollower*> owners;
  const auto collect = [&](auto takes) {
    if (owners.empty()) std::copy_if(followers_.begin(), followers_.end(), std::back_inserter(owners), takes);
  };
  collect([&](const EngineFollower* follower) { return names(message.topic, *follower); });
  if (!owners.empty() && !adopted_) require_names();

  const bool was_adopted = adopted_ && adopted_->topic == message.topic;
  const bool free = !bound_ || (!names_required_ && !(adopted_ && adopted_->peer));
  if (owners.empty() && (was_adopted || free)) {
    collect([&](const EngineFollower* follower) {
      return follower->address().topic.empty() && (!was_adopted || follower->key().worker == adopted_->worker);
    });
    if (!owners.empty()) adopted_ = {std::string(message.topic), owners.front()->key().worker, message.peer};
  }

  const auto other_model = [&](const EngineFollower* follower) { return is_of_other_model(message.topic, follower); };
  if (!std::all_of(owners.begin(), owners.end(), other_model)) std::erase_if(owners, other_model);
  for (EngineFollower* owner : owners) {
    owner->link.topic_problem.clear();
    if (!other_model(owner) || !owner->address().topic.empty()) continue;
    owner->link.topic_problem = fmt::format(
        "the engine's topic names the model '{}', but the worker was given the model '{}'; use one name for both",
        printable_topic(parse_topic(message.topic)->model), owner->key().model);
  }
  return owners;
}

EngineFollower* TopicRoutes::find(const ZmqMessage& message) {
  auto found = known_.find(message.topic);
  if (found == known_.end()) {
    if (message.topic.size() > max_topic_bytes) return nullptr;
    if (known_.size() == max_known_topics) known_.clear();
    found = known_.emplace(message.topic, owners_of(message)).first;
  }
  const std::vector<EngineFollower*>& owners = found->second;
  if (owners.size() <= 1) return owners.empty() ? nullptr : owners.front();
  const std::uint32_t rank = batch_rank(message.payload).value_or(0);
  const auto has_rank = [rank](const EngineFollower* follower) { return follower->key().dp_rank == rank; };
  const auto owner = std::find_if(owners.begin(), owners.end(), has_rank);
  return owner == owners.end() ? owners.front() : *owner;
}

std::string printable_topic(std::string_view topic) {
  std::string text(topic.substr(0, 200));
  std::replace_if(text.begin(), text.end(), [](char letter) { return letter < ' ' || letter > '~'; }, '?');
  return text;
}

}  // namespace kvatlas
