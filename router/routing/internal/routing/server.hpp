// A server is the HTTP server behind one URL. Several ranks of a worker may share it, and they then share its health.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <optional>

#include "base/address.hpp"
#include "base/time.hpp"
#include "routing/failure.hpp"
#include "routing/openai/model_cards.hpp"

namespace kvatlas {

enum class Health : std::uint8_t {
  unchecked,
  passing,
  /// It accepts no connections. It may still be finishing its requests.
  unreachable,
  /// It answers its health checks with an error.
  failing,
  /// It does not answer at all, so its requests are probably stuck.
  unresponsive,
  /// It passes its checks, but computes nothing until it is woken.
  asleep,
};

/// What has been concluded about a server. It changes seldom, and each change makes a new view of the fleet.
struct ServerStatus {
  Health health = Health::unchecked;
  std::string health_error;
  /// Its ADDRESS:PORT, by which a gateway knows it. If its URL has a name, that is empty until it has answered a check.
  std::string endpoint;
  /// Set while it is ejected for failing requests.
  std::optional<Failure> ejected_for;
  /// Its requests and a probe have had no output for a few seconds. It may only be busy.
  bool stalled = false;
  /// Null until it has listed them.
  std::shared_ptr<const ServedModels> models;
  /// The size of each rank's device cache, from its metrics; 0 if it is unknown.
  std::uint64_t cache_tokens = 0;

  friend bool operator==(const ServerStatus&, const ServerStatus&) = default;
};

/// What changes with every request. The fields are atomic, so that requests take no lock for them.
struct Server {
  explicit Server(Url url) : address(std::move(url)) {}

  const Url address;
  /// The whole URL, since servers behind a gateway may differ only in their paths.
  const std::string name = address.origin + address.path;

  /// The lowest rank that has been seen behind it, and whether more than one is there now.
  std::atomic<std::uint32_t> first_rank = UINT32_MAX;
  std::atomic<bool> has_several_ranks = false;

  std::atomic<std::uint32_t> requests = 0;
  /// When it last sent a piece of a good reply, and when it last went from no requests to one.
  std::atomic<Time> last_output{};
  std::atomic<Time> busy_since{};
  /// When the first check began that it has not passed since. It is Time::max() between checks that pass.
  std::atomic<Time> unanswered_since{Time::max()};
  /// Whether a request has failed there since one last succeeded.
  std::atomic<bool> has_failures = false;
  /// Until then, new prompts avoid it.
  std::atomic<Time> suspect_until{};
  /// It has reported cached_tokens at least once.
  std::atomic<bool> reports_hits = false;

  /// For how long it has owed an answer to a health check, with no output to show that it lives.
  Duration unanswered_for(Time now) const {
    return now - std::min(now, std::max(unanswered_since.load(), last_output.load()));
  }
};

}  // namespace kvatlas
