#include "line_log.hpp"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace kvatlas {

LineLog::LineLog(std::string path) : path_(std::move(path)) { reopen(); }

void LineLog::reopen() {
  std::FILE* file = path_ == "-" ? stdout : std::fopen(path_.c_str(), "ae");
  if (file == nullptr) throw std::system_error(errno, std::generic_category(), "cannot write to " + path_);
  const std::lock_guard lock(mutex_);
  file_.reset(file, [](std::FILE* done) { return done == stdout ? 0 : std::fclose(done); });
}

void LineLog::write(std::string_view lines) {
  constexpr std::size_t max_waiting_bytes = 16 << 20;
  const std::lock_guard lock(mutex_);
  if (waiting_.size() >= max_waiting_bytes) {
    ++dropped_;
    return;
  }
  if (waiting_.empty()) thread_[0].post([this] { flush(); });
  waiting_ += lines;
}

void LineLog::flush() {
  std::unique_lock lock(mutex_);
  std::string lines;
  lines.swap(waiting_);
  const auto file = file_;
  lock.unlock();
  if (std::fwrite(lines.data(), 1, lines.size(), file.get()) != lines.size() || std::fflush(file.get()) != 0) {
    dropped_ += static_cast<std::uint64_t>(std::ranges::count(lines, '\n'));
  }
}

}  // namespace kvatlas
