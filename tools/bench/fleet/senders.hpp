// The two ways in which a fleet's events reach a router. Each is a real feed behind real sockets.
#pragma once

#include "busy_worker.hpp"
#include "indexer/catalog.hpp"

namespace kvatlas::bench {

class Sender {
 public:
  virtual ~Sender() = default;

  /// Starts the feed, and returns once it has a source for each worker. The catalog must outlive this object.
  virtual void connect(Catalog& catalog, std::size_t feed_threads) = 0;
  /// Sends the worker's next step, and returns how many blocks that names.
  virtual std::size_t send(std::size_t worker) = 0;
};

std::unique_ptr<Sender> zmq_sender(std::vector<BusyWorker>& workers);
std::unique_ptr<Sender> nats_sender(std::vector<BusyWorker>& workers, const std::string& url);

}  // namespace kvatlas::bench
