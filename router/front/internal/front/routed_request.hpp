// What the proxy and the picker both do with a request: they plan it, get its tokens, let it wait and choose its
// worker. When it ends, in whatever way, its load is released and its record is handed on.
#pragma once

#include "front/front_end.hpp"
#include "routing/dispatch.hpp"

namespace kvatlas {

class RequestError;

inline constexpr std::string_view request_id_header = "x-request-id";
inline constexpr std::string_view rank_header = "x-data-parallel-rank";
/// These tell a client what the router chose, so a worker's reply may not bring its own.
inline constexpr std::string_view worker_reply_header = "x-kvatlas-worker";
inline constexpr std::string_view rank_reply_header = "x-kvatlas-dp-rank";
inline constexpr std::string_view hit_reply_header = "x-kvatlas-cached-tokens";

/// Create and destroy it on the exchange's loop.
class RoutedRequest {
 public:
  RoutedRequest(const RoutedRequest&) = delete;
  RoutedRequest& operator=(const RoutedRequest&) = delete;

 protected:
  RoutedRequest(FrontEnd& front, http::Exchange& exchange);
  ~RoutedRequest();

  /// Fills in `plan_` and `dispatch_`. False if the client has left meanwhile. Throws RequestError.
  http::Task<bool> choose_worker(Route route, FrontEnd::ClientKey client_key, DispatchOptions options);
  /// If so, that is noted in the record.
  bool client_has_left();
  void note_hang_up();
  /// Call it once the worker's reply has begun. The request's body is no longer needed then.
  void on_reply_begun();
  void refuse(const RequestError& error);

  /// The choice of worker and the expected hit tell whether someone has sent this prompt before, so a client that the
  /// engine did not let in never learns them. If scores are secret, only one that the engine has served does.
  static bool may_see_choice(int engine_status, bool scores_are_secret);
  /// The reply's headers that show the choice.
  std::vector<std::pair<std::string_view, std::string>> choice_headers() const;

  FrontEnd& front_;
  http::Exchange& exchange_;
  const http::Request& request_;
  std::string request_id_;
  RequestRecord record_{.arrived = Clock::now()};
  std::optional<Plan> plan_;
  std::optional<Dispatch> dispatch_;

 private:
  /// It waits for the reply to begin, so that the request does not queue behind it at the engine's tokenizer.
  FrontEnd::Check check_;
};

}  // namespace kvatlas
