// Makes the pods that match a selector, or those of an InferencePool, the service's workers.
//
// A pod joins when it is first ready. From then until it is deleted it stays a worker and keeps its blocks, but it gets
// requests only while it is ready. It all runs on a thread of its own.
#pragma once

#include "service/serve.hpp"

namespace kvatlas {

class PodDiscovery {
 public:
  /// The service is not ready before the pods have been listed. Throws std::invalid_argument outside a pod.
  PodDiscovery(Service& service, const DiscoveryOptions& options, const WorkerSpec& defaults);
  ~PodDiscovery();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
