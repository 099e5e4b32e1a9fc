// A forked child inherits our objects, but not their threads, and perhaps with their locks held. Destroying one there
// would crash or hang, or would say goodbye in its parent's name. So a child abandons what it has inherited.
#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>

namespace kvatlas::python {

/// Remembers in which process it was made. A copy remembers the same.
class Birthplace {
 public:
  bool is_this_process() const { return forks_at_birth_ == forks(); }

 private:
  static unsigned forks() {
    static std::atomic<unsigned> count{0};
    [[maybe_unused]] static const int watching = pthread_atfork(nullptr, nullptr, [] { ++count; });
    return count.load(std::memory_order_relaxed);
  }

  unsigned forks_at_birth_ = forks();
};

/// Moves what `object` owns to where it is never destroyed.
template <typename T>
void abandon(T& object) {
  alignas(T) std::byte storage[sizeof(T)];
  std::construct_at(reinterpret_cast<T*>(storage), std::move(object));
}

/// A T that only the process which made it destroys.
template <typename T>
struct AbandonedInChild {
  AbandonedInChild(T made) : value(std::move(made)) {}
  AbandonedInChild(AbandonedInChild&&) noexcept = default;
  ~AbandonedInChild() {
    if (!birthplace.is_this_process()) abandon(value);
  }

  T value;
  Birthplace birthplace;
};

}  // namespace kvatlas::python
