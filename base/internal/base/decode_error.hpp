#pragma once

#include <stdexcept>

namespace kvatlas {

/// A message or a line is not in the format that it should be in. The text says what is wrong with it.
class DecodeError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace kvatlas
