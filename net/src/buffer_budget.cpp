#include "net/buffer_budget.hpp"

#include <fmt/core.h>

#include <utility>

#include "base/request_error.hpp"

namespace kvatlas::http {

void BufferBudget::Share::add_received(std::size_t bytes) {
  held_ += bytes;
  if (budget_.used_.fetch_add(bytes, std::memory_order_relaxed) + bytes <= budget_.limit_) return;
  throw RequestError(
      503, fmt::format("the requests in flight exceed the limit of {} buffered bytes; try again", budget_.limit_));
}

void BufferBudget::Share::add_needed(std::size_t bytes) {
  const std::size_t limit = budget_.limit_;
  if (const std::size_t needed = held_ + bytes; needed > limit) {
    throw RequestError(413, fmt::format("the request needs {} bytes of memory; the limit is {} (--max-buffered-bytes)",
                                        needed, limit));
  }
  for (std::size_t before = budget_.used_; before + bytes <= limit;) {
    if (!budget_.used_.compare_exchange_weak(before, before + bytes)) continue;
    held_ += bytes;
    return;
  }
  throw RequestError(503,
                     fmt::format("the requests in flight leave too little of {} buffered bytes; try again", limit));
}

void BufferBudget::Share::release() {
  if (held_ > 0) budget_.used_.fetch_sub(std::exchange(held_, 0), std::memory_order_relaxed);
}

}  // namespace kvatlas::http
