// The limit on the memory that all requests in flight may hold, however they arrived.
#pragma once

#include <atomic>
#include <cstdint>

namespace kvatlas::http {

/// It is thread-safe.
class BufferBudget {
 public:
  explicit BufferBudget(std::size_t limit) : limit_(limit) {}

  std::size_t used() const { return used_; }

  /// What one request holds of the budget. One thread uses it at a time.
  class Share {
   public:
    explicit Share(BufferBudget& budget) : budget_(budget) {}
    ~Share() { release(); }
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;

    /// Counts bytes of the body, which are in memory already. Throws RequestError with status 503 beyond the limit.
    void add_received(std::size_t bytes);
    /// Counts memory that is about to be taken. Throws RequestError with status 503 if there is no room now, and with
    /// 413 if there never can be.
    void add_needed(std::size_t bytes);
    void release();

   private:
    BufferBudget& budget_;
    std::size_t held_ = 0;
  };

 private:
  const std::size_t limit_;
  std::atomic<std::size_t> used_ = 0;
};

}  // namespace kvatlas::http
