#include "device_path.hpp"

#include <algorithm>
#include <utility>

#include "gpu/back_ends.hpp"

namespace kvatlas::gpu {
namespace {

// CUDA blocks a caller once about a thousand operations wait in a stream. Up to this backlog, counted in blocks, the
// caller gives CUDA the work itself, which saves a thread's wake-up. Beyond it the watcher does, a slice at a time.
constexpr std::uint32_t max_backlog = 640;
constexpr std::uint32_t backlog_per_job = 4;
constexpr std::uint32_t slice_blocks = 256;

/// A slice that the GPU has been given. `event` is null if that failed.
struct Started {
  Slice slice;
  EventPtr event;
};

/// Work that the GPU has been given cannot be recalled. So a job with a deadline is not queued there behind a fence,
/// which may stall for any time, but waits for the fence on the CPU.
bool waits_on_cpu(const Job& job) {
  try {
    return job.transfer().deadline && !job.transfer().after.passed();
  } catch (const std::runtime_error&) {
    return true;  // waiting for the fence reports the failure
  }
}

Started start_slice(Job& job, Slice slice) {
  try {
    if (waits_on_cpu(job)) job.transfer().after.event()->wait();
    job.check_not_cancelled();
    job.note_start();
    const auto& from = static_cast<const MemoryStorage&>(*job.transfer().from);
    const auto& to = static_cast<const MemoryStorage&>(*job.transfer().to);
    const Fence& after = job.transfer().after;
    const auto moves = job.moves(slice);
    if (!from.on_device()) return {slice, to.on_device()->from_host(from.runs(), moves, job.range(), after)};
    if (!to.on_device()) return {slice, from.on_device()->to_host(to.runs(), moves, job.range(), after)};
    return {slice, from.on_device()->to_device(*to.on_device(), moves, job.range(), after)};
  } catch (const std::exception& error) {
    job.fail(slice, error.what());
    return {slice, nullptr};
  }
}

void wait_for_slice(Job& job, const Started& started) {
  try {
    if (started.event) started.event->wait();
  } catch (const std::exception& error) {
    job.fail(started.slice, error.what());
  }
}

/// Keeps two slices in flight, so that the link does not idle and a cancellation still takes effect soon.
void move_in_slices(Job& job) {
  Started last;
  for (std::uint32_t first = 0; first < job.all().count; first += slice_blocks) {
    const Slice slice{first, std::min(slice_blocks, job.all().count - first)};
    wait_for_slice(job, std::exchange(last, start_slice(job, slice)));
  }
  wait_for_slice(job, last);
}

}  // namespace

bool DevicePath::serves(const Storage& from, const Storage& to) {
  if (from.memory() == Memory::pinned) return to.memory() == Memory::device;
  if (from.memory() != Memory::device) return false;
  return to.memory() == Memory::pinned || (to.memory() == Memory::device && to.device() == from.device());
}

void DevicePath::start(const std::shared_ptr<Job>& job) {
  const std::size_t weight = std::size_t{job->all().count} + backlog_per_job;
  std::optional<Started> started;
  if ((*backlog_ += weight) <= max_backlog && !waits_on_cpu(*job)) {
    started = start_slice(*job, job->all());
    job->set_last_event(started->event);
  }
  run_on(watcher_, [job, started = std::move(started), weight, backlog = backlog_] {
    started ? wait_for_slice(*job, *started) : move_in_slices(*job);
    *backlog -= weight;
    job->finish(job->all().count);
  });
}

}  // namespace kvatlas::gpu
