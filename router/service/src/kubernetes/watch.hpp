// Keeps up with a collection of objects in the Kubernetes API. It lists them, and then watches for changes.
//
// 1. A watch that the server ends in good order goes on from the last version that was seen.
// 2. After any other end, such as an expired version or a restart of the server, the collection is listed again.
// 3. A list is shown only when all its pages have come. Until then, and while the server is away, the last state
// stands.
#pragma once

#include "base/address.hpp"
#include "base/json.hpp"
#include "net/client.hpp"

namespace kvatlas::kubernetes {

/// How a pod reaches the API server.
struct Account {
  /// Reads the variables and the folder that Kubernetes gives a pod. Throws std::invalid_argument.
  static Account from_folder(const std::string& folder);

  Url server;
  /// It is read for each request, because the token is replaced every hour or so.
  std::string token_file;
  http::ClientOptions client;
  std::string name_space;
};

class Watch {
 public:
  /// Its methods run on the watch's loop. An exception counts as a failure of the watch.
  class Observer {
   public:
    /// A list begins. The objects up to the next on_current() are all that there are.
    virtual void on_list() = 0;
    virtual void on_object(const Json& object, bool is_deleted) = 0;
    /// What it has been told is now the server's present state.
    virtual void on_current() = 0;
    virtual void on_failure(const std::string& cause) = 0;

   protected:
    ~Observer() = default;
  };

  /// `collection` is a path with a query, such as "/api/v1/namespaces/a/pods?labelSelector=b".
  Watch(http::EventLoop& loop, http::Client& client, const Account& account, std::string collection, Observer& observer)
      : loop_(loop), client_(client), account_(account), collection_(std::move(collection)), observer_(observer) {}

  http::Task<> run(std::stop_token stop);

 private:
  http::Task<> list(std::stop_token stop);
  http::Task<> follow(std::stop_token stop);
  void take_event(const Json& event);
  std::string authorization() const;

  http::EventLoop& loop_;
  http::Client& client_;
  const Account& account_;
  const std::string collection_;
  Observer& observer_;
  /// Empty while a list is needed.
  std::string version_;
};

}  // namespace kvatlas::kubernetes
