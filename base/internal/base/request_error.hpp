#pragma once

#include <stdexcept>
#include <string>

namespace kvatlas {

/// A request is refused with this HTTP status. The text is for the client.
class RequestError : public std::runtime_error {
 public:
  RequestError(int status, const std::string& text) : std::runtime_error(text), status_(status) {}
  int status() const { return status_; }

 private:
  int status_;
};

}  // namespace kvatlas
