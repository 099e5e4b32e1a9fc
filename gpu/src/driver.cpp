#include "gpu/driver.hpp"

#include <stdexcept>

namespace kvatlas::gpu {
namespace {

struct Found {
  std::unique_ptr<Driver> driver;
  std::string why_not;
};

Found find_driver() {
#ifdef KVATLAS_WITH_CUDA
  try {
    return {open_cuda_driver(), ""};
  } catch (const std::runtime_error& error) {
    return {nullptr, error.what()};
  }
#else
  return {nullptr, "kvatlas was built without a CUDA toolkit"};
#endif
}

const Found& found() {
  // Never destroyed: a host process may drop its storages while it exits.
  static const Found* const result = new Found(find_driver());
  return *result;
}

}  // namespace

Driver* driver() { return found().driver.get(); }

const std::string& why_no_gpu() { return found().why_not; }

Fence::Fence(Stream stream, int device) {
  if (Driver* gpu = driver()) event_ = gpu->record(stream, device);
}

bool Fence::passed() const { return !event_ || event_->passed(); }

}  // namespace kvatlas::gpu
