#pragma once

#include <deque>
#include <optional>
#include <string>
#include <unordered_map>

namespace kvatlas {

/// Messages in one lane for each sender. Lanes take turns by bytes, so a flood delays only its own sender, and loses
/// only its own messages. Not thread-safe.
class FairInbox {
 public:
  FairInbox(std::size_t max_lane_bytes, std::size_t max_bytes)
      : max_lane_bytes_(max_lane_bytes), max_bytes_(max_bytes) {}

  /// False if the message was dropped.
  bool push(std::string_view sender, std::string_view message) {
    const std::size_t cost = cost_of(message);
    if (bytes_ + cost > max_bytes_ || cost > max_lane_bytes_) return false;
    const auto [entry, is_new] = lanes_.try_emplace(std::string(sender));
    Lane& lane = entry->second;
    if (lane.bytes + cost > max_lane_bytes_) return false;
    if (is_new) turns_.push_back(&*entry);
    lane.messages.emplace_back(message);
    lane.bytes += cost;
    bytes_ += cost;
    return true;
  }

  std::optional<std::string> pop() {
    if (turns_.empty()) return std::nullopt;
    auto* const entry = turns_.front();
    Lane& lane = entry->second;
    std::string message = std::move(lane.messages.front());
    lane.messages.pop_front();
    const std::size_t cost = cost_of(message);
    lane.bytes -= cost;
    bytes_ -= cost;
    turn_bytes_ += cost;
    if (lane.messages.empty() || turn_bytes_ >= bytes_a_turn) {
      turn_bytes_ = 0;
      turns_.pop_front();
      if (lane.messages.empty()) {
        lanes_.erase(lanes_.find(entry->first));
      } else {
        turns_.push_back(entry);
      }
    }
    return message;
  }

  bool empty() const { return turns_.empty(); }

 private:
  struct Lane {
    std::deque<std::string> messages;
    std::size_t bytes = 0;
  };
  using Lanes = std::unordered_map<std::string, Lane>;

  static constexpr std::size_t bytes_a_turn = 256 << 10;
  // Even an empty message takes time and memory.
  static std::size_t cost_of(std::string_view message) { return message.size() + 256; }

  std::size_t max_lane_bytes_;
  std::size_t max_bytes_;
  Lanes lanes_;
  std::deque<Lanes::value_type*> turns_;
  std::size_t bytes_ = 0;
  std::size_t turn_bytes_ = 0;
};

}  // namespace kvatlas
