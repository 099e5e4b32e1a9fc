// A running indexer service, fed by 64 ZMQ publishers of its own and timed by its process's CPU clock.
#pragma once

#include <sys/types.h>

#include <memory>

#include "round.hpp"

namespace kvatlas::bench {

struct Costs {
  double query_cpu_s = 0;
  double ingest_cpu_s = 0;
  std::uint64_t wrong_answers = 0;
};

class Contender {
 public:
  /// Registers the workers, and waits until the service has subscribed to each.
  Contender(const std::string& url, pid_t process, std::uint32_t block_size);
  ~Contender();

  /// Asks the queries, then sends the events and waits until all have been applied.
  void play(const Round& round);

  const Costs& costs() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::bench
