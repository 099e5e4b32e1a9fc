#include "write_without_waiting.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <climits>

namespace kvatlas {

std::optional<std::size_t> write_without_waiting(int descriptor, std::string_view lines,
                                                 std::chrono::milliseconds patience) {
  struct stat file{};
  if (fstat(descriptor, &file) != 0) return std::nullopt;
  if (!S_ISREG(file.st_mode)) {
    pollfd room{descriptor, POLLOUT, 0};
    if (poll(&room, 1, static_cast<int>(patience.count())) <= 0) return 0;
    // A pipe that has room takes PIPE_BUF bytes in one piece. Ending at a line's end keeps writers from mixing lines.
    lines = lines.substr(0, PIPE_BUF);
    if (const std::size_t end = lines.rfind('\n'); end != std::string_view::npos) lines = lines.substr(0, end + 1);
  }
  // Another writer may have taken the room since the poll. RWF_NOWAIT covers that, where the kernel supports it.
  const bool has_reader = S_ISFIFO(file.st_mode) || S_ISSOCK(file.st_mode);
  const iovec piece{const_cast<char*>(lines.data()), lines.size()};
  ssize_t written = has_reader ? pwritev2(descriptor, &piece, 1, -1, RWF_NOWAIT) : -1;
  if (written < 0 && !(has_reader && errno == EAGAIN)) written = ::write(descriptor, lines.data(), lines.size());
  if (written >= 0) return static_cast<std::size_t>(written);
  if (errno == EAGAIN || errno == EINTR) return 0;
  return std::nullopt;
}

}  // namespace kvatlas
