// The transfer engine's interface to a GPU. It is implemented in gpu/cuda/, which a build without CUDA leaves out.
//
// Every method is thread-safe, and throws std::runtime_error if CUDA fails.
#pragma once

#include "gpu/runs.hpp"

namespace kvatlas::gpu {

/// A point in the work of one or more CUDA streams.
class Fence::Event {
 public:
  virtual ~Event() = default;

  virtual bool passed() const = 0;
  /// Sleeps until it has passed.
  virtual void wait() const = 0;
  /// Makes the later work of `stream` wait for it.
  virtual void order_before(Stream stream) const = 0;
};

using EventPtr = std::shared_ptr<Fence::Event>;

/// The blocks of one storage on a GPU.
///
/// Each copy starts once `after` has passed, and returns an event that passes when it is over. If it throws, none of
/// its work still runs.
class DeviceBlocks {
 public:
  virtual ~DeviceBlocks() = default;

  virtual EventPtr to_host(std::span<const Run> pinned, std::span<const BlockMove> moves, ContentRange range,
                           const Fence& after) const = 0;
  virtual EventPtr from_host(std::span<const Run> pinned, std::span<const BlockMove> moves, ContentRange range,
                             const Fence& after) const = 0;
  /// `target` is on the same GPU.
  virtual EventPtr to_device(const DeviceBlocks& target, std::span<const BlockMove> moves, ContentRange range,
                             const Fence& after) const = 0;
};

class Driver {
 public:
  struct Place {
    Memory memory;
    int device;
  };

  virtual ~Driver() = default;

  /// Zeroed device memory.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes, int device) = 0;
  /// The same memory, page-locked until the result is dropped.
  virtual std::shared_ptr<std::byte> pin(std::shared_ptr<std::byte> memory, std::size_t bytes, int device) = 0;
  virtual Place place_of(const void* address) = 0;
  virtual EventPtr record(Stream stream, int device) = 0;
  /// The first call for a GPU also allocates its staging memory, so that a lack of memory shows at start-up.
  virtual std::unique_ptr<DeviceBlocks> describe(std::span<const Run> runs, int device) = 0;
};

/// Null if no GPU can be used.
Driver* driver();

/// Defined only in a build with CUDA. Throws std::runtime_error, with the reason, if no GPU can be used.
std::unique_ptr<Driver> open_cuda_driver();

}  // namespace kvatlas::gpu
