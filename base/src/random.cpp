#include "base/random.hpp"

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace kvatlas {

std::uint64_t random_word() {
  std::uint64_t word = 0;
  if (getentropy(&word, sizeof word) != 0) throw std::system_error(errno, std::generic_category(), "getentropy");
  return word;
}

}  // namespace kvatlas
