// The orders that have not ended yet, and what their replies teach about the links. The selector's lock guards it.
#pragma once

#include <unordered_map>

#include "decision_input.hpp"

namespace kvatlas::routing {

/// An order that has been booked, and is to be sent once the selector's lock is released.
struct OrderToSend {
  std::uint64_t id = 0;
  std::size_t candidate = 0;
  FetchOffer offer;
  bool is_awaited = true;
  /// Null if there is no order.
  std::shared_ptr<Fetch> fetch;

  void send(const Prompt& prompt, std::span<const Candidate> candidates) const;
};

class OpenFetches {
 public:
  /// An order is given up this long after its own timeout.
  static constexpr Duration grace = std::chrono::seconds(2);

  /// Replicas must differ in `first_id`.
  explicit OpenFetches(std::uint64_t first_id) : next_id_(first_id) {}

  /// Books the offer of the candidate at `position`. `receiver` is that candidate, and `lender` the offer's.
  OrderToSend open(const DecisionInput& input, std::size_t position, std::shared_ptr<SourceStats> receiver,
                   std::shared_ptr<SourceStats> lender);
  void take_reply(std::uint64_t id, const std::optional<FetchResult>& result, Time now);
  void expire(Time now);

 private:
  struct Open {
    std::shared_ptr<Fetch> fetch;
    std::shared_ptr<SourceStats> receiver;
    std::shared_ptr<SourceStats> lender;
    Time sent;
    Duration timeout{};
    /// No other fetch was known to use either end when it began, so its time is the link's own.
    bool is_alone = false;
  };

  static void close(const Open& open, const std::optional<FetchResult>& result, Time now);

  std::uint64_t next_id_;
  std::unordered_map<std::uint64_t, Open> open_;
};

}  // namespace kvatlas::routing
