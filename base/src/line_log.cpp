#include "base/line_log.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <system_error>
#include <utility>

#include "base/log.hpp"
#include "write_without_waiting.hpp"

namespace kvatlas {
namespace {

/// A writer that was killed may have left half a line.
bool ends_mid_line(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return file.seekg(-1, std::ios::end) && file.get() > '\n';
}

/// Removes the bytes that were written last. It fails for a pipe, and if another process has appended since.
bool take_back(int descriptor, std::size_t bytes) {
  struct stat file{};
  const off_t end = lseek(descriptor, 0, SEEK_CUR);
  const off_t start = end - static_cast<off_t>(bytes);
  return start >= 0 && fstat(descriptor, &file) == 0 && file.st_size == end && ftruncate(descriptor, start) == 0 &&
         lseek(descriptor, start, SEEK_SET) == start;
}

}  // namespace

LineLog::LineLog(std::string path) : path_(std::move(path)) { reopen(); }

void LineLog::reopen() {
  std::FILE* file = path_ == "-" ? stdout : std::fopen(path_.c_str(), "ae");
  if (file == nullptr) throw std::system_error(errno, std::generic_category(), "cannot write to " + path_);
  if (file != stdout) {
    // Each batch is one write, so replicas that share the file do not mix their lines.
    std::setvbuf(file, nullptr, _IONBF, 0);
    if (ends_mid_line(path_)) std::fputc('\n', file);
  }
  const std::lock_guard lock(mutex_);
  file_.reset(file, [](std::FILE* done) { return done == stdout ? 0 : std::fclose(done); });
}

void LineLog::reopen_all(std::initializer_list<LineLog*> logs) {
  std::string failures;
  for (LineLog* each : logs) {
    try {
      if (each != nullptr) each->reopen();
    } catch (const std::runtime_error& error) {
      failures.append(failures.empty() ? "" : "; ").append(error.what());
    }
  }
  if (!failures.empty()) throw std::runtime_error(failures);
}

void LineLog::write(std::string_view lines) {
  constexpr std::size_t max_waiting_bytes = 16 << 20;
  const std::lock_guard lock(mutex_);
  if (waiting_.empty() ? writer_.post([this] { flush(); }) : waiting_.size() < max_waiting_bytes) {
    waiting_ += lines;
  } else {
    lose(1, "it takes lines more slowly than they come");
  }
}

std::optional<LineLog::Loss> LineLog::last_loss() const {
  const std::lock_guard lock(mutex_);
  return last_loss_;
}

void LineLog::lose(std::uint64_t lines, std::string cause) {
  dropped_ += lines;
  last_loss_ = {Clock::now(), std::move(cause)};
}

void LineLog::flush() {
  std::unique_lock lock(mutex_);
  const std::string lines = std::exchange(waiting_, {});
  const auto file = file_;
  lock.unlock();
  const int descriptor = fileno(file.get());
  if (is_torn_) is_torn_ = write_without_waiting(descriptor, "\n") != 1;
  std::string_view rest = lines;
  std::optional<std::size_t> written;
  do {
    written = write_without_waiting(descriptor, rest, std::chrono::seconds(1));
    rest.remove_prefix(written.value_or(0));
  } while (!rest.empty() && written && (*written > 0 || !closing_));
  if (rest.empty()) return;
  const std::string cause = written ? "nobody reads it" : std::generic_category().message(errno);
  const std::string_view done(lines.data(), lines.size() - rest.size());
  const std::size_t torn_bytes = done.size() - (done.rfind('\n') + 1);
  if (torn_bytes > 0) is_torn_ = !take_back(descriptor, torn_bytes);
  if (dropped_ == 0) log::error("cannot write to {}: {}", path_, cause);
  lock.lock();
  lose(static_cast<std::uint64_t>(std::ranges::count(rest, '\n')), cause);
}

}  // namespace kvatlas
