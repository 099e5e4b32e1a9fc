// Measures the transfer engine on this machine, beside the plain ways to move blocks.
//
// Methods take turns within each round, every figure is a median over the rounds, and every block that a timed run
// moved is then compared with its source.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace kvatlas::transfer_bench {

struct Options {
  std::uint32_t device = 0;
  std::uint32_t rounds = 15;
  /// Where a scratch file goes.
  std::string disk_dir;
  /// Small pools and few rounds: a check that everything works, not a measurement.
  bool quick = false;
};

struct Method {
  std::string name;
  double bytes_per_s = 0;
  /// The fraction by which a matrix product like a decode step's slows down while this method runs continuously, and
  /// the method's rate meanwhile. They are measured only if cuBLAS is found.
  std::optional<double> slowdown;
  double loaded_bytes_per_s = 0;
};

struct Scattered {
  bool to_device = false;
  std::size_t piece_bytes = 0;
  std::size_t block_bytes = 0;
  std::uint32_t blocks = 0;
  /// The rate of one large copy between pinned and device memory, in the same direction and the same rounds.
  double ceiling_bytes_per_s = 0;
  /// The transfer engine comes first, and the baselines follow.
  std::vector<Method> methods;
};

struct Disk {
  bool direct_io = false;
  /// The rate of plain reads into pinned memory, with the number of threads that was fastest.
  double raw_read_bytes_per_s = 0;
  std::uint32_t raw_read_threads = 0;
  double to_device_bytes_per_s = 0;
  double from_device_bytes_per_s = 0;
};

struct Report {
  std::string hardware;
  bool gpu = false;
  std::vector<Scattered> scattered;
  Disk disk;
  std::uint64_t verified_bytes = 0;
};

/// Throws std::runtime_error if any byte arrives wrong.
Report measure(const Options& options);

std::string to_text(const Report& report);
std::string to_json(const Report& report);

}  // namespace kvatlas::transfer_bench
