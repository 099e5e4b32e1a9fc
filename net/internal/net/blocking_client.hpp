// An HTTP client for threads that may wait.
#pragma once

#include <memory>

#include "base/address.hpp"
#include "net/message.hpp"
#include "net/options.hpp"

namespace kvatlas::http {

/// It keeps its connections alive between requests. One thread uses it at a time.
class BlockingClient {
 public:
  explicit BlockingClient(ClientOptions options = {});
  ~BlockingClient();

  /// Returns a reply of any status. Throws std::runtime_error, naming the URL and the cause, if there is none.
  Reply fetch(const Url& url, const ClientRequest& request, Duration timeout = std::chrono::seconds(30));

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::http
