// Picks up renewed certificates and tokens, and reopens the logs on SIGHUP. Whatever cannot be read or opened stays as
// it was, and is shown as a problem.
#pragma once

#include "service/service.hpp"

namespace kvatlas {

class Reloader {
 public:
  /// Both must outlive it.
  Reloader(Service& service, const ServiceOptions& options) : service_(service), options_(options) {}

  /// Call it several times a second.
  void look(Time now);

 private:
  std::string reread_secrets() const;

  Service& service_;
  const ServiceOptions& options_;
  Time last_read_ = Clock::now();
  /// Why the logs could not be reopened at the last SIGHUP.
  std::string log_failure_;
};

}  // namespace kvatlas
