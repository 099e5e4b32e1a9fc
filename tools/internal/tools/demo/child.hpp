#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace kvatlas::demo {

/// A child process. It ends when this object is destroyed or the thread that started it ends, even by a kill.
///
/// It has its own process group, so Ctrl-C reaches only the parent. It inherits no KVATLAS_* variable, so the settings
/// of a real fleet cannot reach it. Its output is kept in memory.
class Child {
 public:
  /// The first word is the program's path.
  Child(std::string name, std::vector<std::string> words);
  /// Stops it, by force if it takes over five seconds.
  ~Child();
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  /// Throws std::runtime_error, with its last output, if it has ended.
  void check_running();

 private:
  bool ended();

  const std::string name_;
  int output_ = -1;
  pid_t pid_ = 0;
};

/// This many different ports that are free on loopback now.
std::vector<int> free_ports(std::size_t count);

}  // namespace kvatlas::demo
