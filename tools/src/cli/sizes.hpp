// Whole numbers as people write them in flags: 4096, 64MiB, 1.5GB, or 2Gi as in Kubernetes.
#pragma once

#include <cstdint>
#include <string>

namespace kvatlas::cli {

/// Units with an "i" count in powers of 1,024, and the others in powers of 1,000. Only a number with a unit may have a
/// fraction. The result is whole, and may exceed 64 bits. Throws std::invalid_argument.
long double parse_size(const std::string& text);

/// In the largest binary unit that divides it.
std::string size_text(std::uint64_t bytes);

}  // namespace kvatlas::cli
