// Finds the handler of each API request, checks its token, and turns exceptions into error replies.
#pragma once

#include "net/server.hpp"

namespace kvatlas::api {

/// Counts one route's replies. It is thread-safe.
using RouteMeter = std::function<void(int status, Duration took)>;
using MakeMeter = std::function<RouteMeter(const std::string& route)>;

struct Answer {
  int status = 200;
  std::string body = R"({"status":"ok"})";
  std::string_view type = http::json_type;
};

/// One request to a route. It may be copied and answered later, on the exchange's loop.
struct Call {
  std::shared_ptr<http::Exchange> exchange;
  /// What stood for {id} in the route's path, decoded.
  std::string id;
  const RouteMeter* meter = nullptr;
  Time start;

  const http::Request& request() const { return exchange->request(); }

  void answer(const Answer& answer, http::Headers headers = {}) const;
  /// Answers with what `work` returns, or with the error that it throws.
  void answer_with(const std::function<Answer()>& work) const;
  /// The same, with `work` run on another loop, for what would hold up other requests. It must not use this call.
  void answer_from(http::EventLoop& other, std::function<Answer()> work) const;
};

enum class Access : std::uint8_t {
  open,
  /// Reads scores. It takes the token only if the service is told so.
  query,
  /// Changes state or lists the index.
  guarded,
};

struct AccessOptions {
  /// An empty token guards nothing.
  std::string token;
  bool guard_queries = false;
};

/// Fill it before the server starts. After that it is thread-safe.
class RouteTable {
 public:
  using Handler = std::function<void(const Call&)>;

  RouteTable(MakeMeter make_meter, AccessOptions access)
      : make_meter_(std::move(make_meter)), access_(std::move(access)) {}

  /// One segment of `path` may be {id}. Both texts are literals.
  void add(std::string_view method, std::string_view path, Access access, Handler handler);

  /// Refuses a request that lacks its token, before its body is read.
  void screen(http::Exchange& exchange) const;
  /// False, with the request left unanswered, if its path is not in the table.
  bool handle(const std::shared_ptr<http::Exchange>& exchange) const;

 private:
  struct Route {
    std::string_view method;
    /// The path before {id}, and after it if there is one.
    std::string_view head;
    std::optional<std::string_view> tail;
    Access access;
    Handler handler;
    RouteMeter meter;

    /// The undecoded id, or an empty one, if the path is this route's.
    std::optional<std::string_view> match(std::string_view path) const;
  };

  const Route* find(const http::Request& request) const;

  MakeMeter make_meter_;
  const AccessOptions access_;
  std::vector<Route> routes_;
};

}  // namespace kvatlas::api
