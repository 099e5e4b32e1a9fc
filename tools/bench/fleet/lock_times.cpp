#include "lock_times.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <memory>
#include <unordered_map>

#include "measure.hpp"

namespace kvatlas::bench {
namespace {

struct Mutex {
  double locked_at = 0;
  double total_s = 0;
  double longest_s = 0;
};

thread_local std::unordered_map<pthread_mutex_t*, Mutex>* timed = nullptr;

using Call = int (*)(pthread_mutex_t*);

}  // namespace

LockTimes time_locks(const std::function<void()>& work) {
  std::unordered_map<pthread_mutex_t*, Mutex> mutexes;
  const std::shared_ptr<void> stop_timing(timed = &mutexes, [](void*) { timed = nullptr; });
  work();
  LockTimes times;
  for (const auto& [address, mutex] : mutexes) {
    times.busiest_s = std::max(times.busiest_s, mutex.total_s);
    times.longest_s = std::max(times.longest_s, mutex.longest_s);
  }
  return times;
}

extern "C" int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  static const auto real = reinterpret_cast<Call>(dlsym(RTLD_NEXT, "pthread_mutex_lock"));
  Mutex* const own = timed == nullptr ? nullptr : &(*timed)[mutex];
  const int result = real(mutex);
  if (own != nullptr) own->locked_at = wall_seconds();
  return result;
}

extern "C" int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  static const auto real = reinterpret_cast<Call>(dlsym(RTLD_NEXT, "pthread_mutex_unlock"));
  if (timed != nullptr) {
    const double now = wall_seconds();
    Mutex& own = (*timed)[mutex];
    own.total_s += now - own.locked_at;
    own.longest_s = std::max(own.longest_s, now - own.locked_at);
  }
  return real(mutex);
}

}  // namespace kvatlas::bench
