// Keeps a request with a large body from holding up the others, and from taking memory that nobody counts.
//
// Parsing, hashing and looking up 60 MiB of tokens takes long enough to stall every stream on an event loop. Such work
// therefore runs on threads of its own. For an ordinary body the change of threads would cost more than the work.
#pragma once

#include "net/server.hpp"

namespace kvatlas {

/// It is thread-safe, and must outlive the server.
class LargeBodies {
 public:
  explicit LargeBodies(std::size_t threads) : executor_("kvatlas-body", threads, max_waiting_bodies) {}

  static bool is_large(std::string_view body) { return body.size() > max_ordinary_bytes; }

  /// The memory that working on a JSON body may take, if that is enough to count.
  static std::size_t working_bytes(std::string_view body) {
    return is_large(body) ? body.size() * working_bytes_per_byte : 0;
  }

  /// Counts that memory against the server's limit, until the exchange releases its own body. Throws RequestError if
  /// there is no room.
  static void count_memory(http::Exchange& exchange, std::string_view body) {
    if (is_large(body)) exchange.count_memory(working_bytes(body));
  }

  /// Runs `work`, off the loop if `body` is large, and passes on its exception. Of the exchange, the work may use only
  /// the request. Throws RequestError with status 503 if too many bodies are waiting.
  template <typename Work>
  http::Task<> run(http::Exchange& exchange, std::string_view body, Work& work) {
    return run(exchange.loop(), body, work);
  }
  template <typename Work>
  http::Task<> run(http::EventLoop& loop, std::string_view body, Work& work) {
    if (!is_large(body)) co_return work();
    co_await http::offload(loop, executor_, std::ref(work));
  }

 private:
  static constexpr std::size_t max_ordinary_bytes = std::size_t{1} << 20;
  /// The two bytes "1," become a token of four bytes or a hash of eight. A text is copied for routing, for /tokenize
  /// and for the tenant's salt.
  static constexpr std::size_t working_bytes_per_byte = 4;
  static constexpr std::size_t max_waiting_bodies = 1024;

  Executor executor_;
};

}  // namespace kvatlas
