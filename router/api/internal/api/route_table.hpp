// Finds the handler of each API request, checks its token, and turns exceptions into error replies.
#pragma once

#include "api/options.hpp"
#include "front/large_bodies.hpp"
#include "net/server.hpp"

namespace kvatlas::api {

/// Counts one route's replies. It is thread-safe.
using RouteMeter = std::function<void(int status, Duration took)>;
using MakeMeter = std::function<RouteMeter(const std::string& route)>;

struct Answer {
  int status = 200;
  std::string body = R"({"status":"ok"})";
  std::string_view type = http::json_type;
  std::vector<http::Header> headers;
};

/// One request to a route.
struct Call {
  http::Exchange& exchange;
  /// What stood for {id} in the route's path, decoded.
  std::string id;
  Time start;

  const http::Request& request() const { return exchange.request(); }
};

enum class Access : std::uint8_t {
  open,
  /// Reads scores. It takes the token only if the service is told so.
  query,
  /// Changes state or lists the index.
  guarded,
};

/// Fill it before the server starts. After that it is thread-safe.
class RouteTable {
 public:
  using Handler = std::function<Answer(const Call&)>;
  /// If it streams a reply itself, its answer is not sent.
  using WaitingHandler = std::function<http::Task<Answer>(const Call&)>;

  RouteTable(MakeMeter make_meter, AccessOptions access, LargeBodies& large_bodies)
      : make_meter_(std::move(make_meter)), access_(std::move(access)), large_bodies_(large_bodies) {}

  /// One segment of `path` may be {id}. Both texts are literals. The handler runs on the request's event loop,
  /// except that a Handler runs on another thread if the body is large. It must use nothing but the request.
  void add(std::string_view method, std::string_view path, Access access, Handler handler);
  void add(std::string_view method, std::string_view path, Access access, WaitingHandler handler);
  /// For a handler that would hold up other requests. It runs on `executor`, and uses nothing but the request.
  void add(std::string_view method, std::string_view path, Access access, Executor& executor, Handler handler);

  /// Where a WaitingHandler reads its body.
  LargeBodies& large_bodies() const { return large_bodies_; }

  /// Refuses a request that lacks its token, before its body is read.
  void screen(http::Exchange& exchange) const;
  http::Task<> handle(http::Exchange& exchange) const;

 private:
  struct Route {
    std::string_view method;
    /// The path before {id}, and after it if there is one.
    std::string_view head;
    std::optional<std::string_view> tail;
    Access access;
    RouteMeter meter;
    /// One of the two is set.
    Handler handler;
    WaitingHandler waiting_handler;

    /// The undecoded id, or an empty one, if the path is this route's.
    std::optional<std::string_view> match(std::string_view path) const;
  };

  Route& add_route(std::string_view method, std::string_view path, Access access);
  const Route* find(const http::Request& request) const;
  void refuse_unknown(http::Exchange& exchange) const;

  const MakeMeter make_meter_;
  const AccessOptions access_;
  LargeBodies& large_bodies_;
  std::vector<Route> routes_;
};

}  // namespace kvatlas::api
