// A log file that no writer waits for: a background thread does the writing. Every method is thread-safe.
//
// Lines are lost whole. If the disk fills up in the middle of one, its start is taken back out of the file.
#pragma once

#include <atomic>
#include <cstdio>
#include <mutex>
#include <optional>
#include <string>

#include "base/executor.hpp"
#include "base/time.hpp"

namespace kvatlas {

class LineLog {
 public:
  /// Appends to `path`, or to standard output for "-". Throws std::runtime_error.
  explicit LineLog(std::string path);
  /// Writes the lines that are waiting, unless the file is a pipe that nobody reads.
  ~LineLog() { closing_ = true; }

  /// Takes whole lines, with their ends. They are dropped if 16 MiB are waiting already.
  void write(std::string_view lines);
  /// Opens the path again, after the file was moved away. Throws std::runtime_error.
  void reopen();
  /// Reopens those that are not null. If any fails, it throws after trying the others.
  static void reopen_all(std::initializer_list<LineLog*> logs);

  /// Lines lost to a full queue or a failed write.
  std::uint64_t dropped() const { return dropped_; }

  struct Loss {
    Time time;
    std::string cause;
  };
  std::optional<Loss> last_loss() const;
  const std::string& path() const { return path_; }

 private:
  void flush();
  /// The lock must be held.
  void lose(std::uint64_t lines, std::string cause);

  const std::string path_;
  std::atomic<std::uint64_t> dropped_{0};
  std::atomic<bool> closing_{false};
  /// Set while the file ends in half a line that could not be taken back. Only the writer's thread uses it.
  bool is_torn_ = false;
  mutable std::mutex mutex_;
  std::optional<Loss> last_loss_;
  std::string waiting_;
  std::shared_ptr<std::FILE> file_;
  Executor writer_{"kvatlas-log", 1, 1};
};

}  // namespace kvatlas
