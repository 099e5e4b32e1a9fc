#include "log/format/rotating_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <cstring>
#include <utility>

#include "base/log.hpp"

namespace kvatlas {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t max_buffer_bytes = 1U << 20;
constexpr int fastest_level = 1;

std::string gzip_member(std::string& text) {
  z_stream stream{};
  constexpr int gzip_header = 16;
  constexpr int memory_level = 8;
  if (deflateInit2(&stream, fastest_level, Z_DEFLATED, gzip_header + MAX_WBITS, memory_level, Z_DEFAULT_STRATEGY) !=
      Z_OK) {
    throw std::bad_alloc();
  }
  std::string member(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = static_cast<uInt>(text.size());
  stream.next_out = reinterpret_cast<Bytef*>(member.data());
  stream.avail_out = static_cast<uInt>(member.size());
  deflate(&stream, Z_FINISH);
  member.resize(stream.total_out);
  deflateEnd(&stream);
  return member;
}

std::string zstd_frame(const std::string& text) {
  std::string frame(ZSTD_compressBound(text.size()), '\0');
  const std::size_t size = ZSTD_compress(frame.data(), frame.size(), text.data(), text.size(), fastest_level);
  if (ZSTD_isError(size) != 0) throw std::bad_alloc();
  frame.resize(size);
  return frame;
}

/// The number goes before the extensions, so that a shell's glob lists the files in order, and the newest last.
fs::path next_numbered(const fs::path& path) {
  fs::path stem = path.filename();
  if (stem.extension() == ".gz" || stem.extension() == ".zst") stem = stem.stem();
  stem = stem.stem();
  const std::string head = stem.string() + ".";
  const std::string tail = path.filename().string().substr(stem.string().size());

  std::uint64_t highest = 0;
  for (const auto& entry : fs::directory_iterator(fs::absolute(path).parent_path())) {
    const std::string name = entry.path().filename();
    if (!name.starts_with(head)) continue;
    std::uint64_t number = 0;
    const char* rest = std::from_chars(name.data() + head.size(), name.data() + name.size(), number).ptr;
    // An earlier file that was compressed since then keeps its number.
    if (std::string_view(rest).starts_with(tail)) highest = std::max(highest, number);
  }
  return path.parent_path() / fmt::format("{}{:06}{}", head, highest + 1, tail);
}

}  // namespace

RotatingFile::RotatingFile(RotatingFileOptions options) : options_(std::move(options)) {
  try {
    open();
    if (!regular_ || lseek(descriptor_, 0, SEEK_END) == 0) return;
    if (!options_.resume) {
      throw std::runtime_error(fmt::format(
          "{} already exists; choose another name, or add --resume to set it aside under a number", options_.path));
    }
    set_aside();
    open();
  } catch (...) {
    if (descriptor_ >= 0) close(descriptor_);
    throw;
  }
}

RotatingFile::~RotatingFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

void RotatingFile::fail(std::string_view action) const {
  const char* cause = std::strerror(errno);
  throw std::runtime_error(
      fmt::format("cannot {} {}: {}", action, options_.path == "-" ? "standard output" : options_.path, cause));
}

void RotatingFile::open() {
  const bool standard_output = options_.path == "-" || options_.path == "/dev/stdout";
  descriptor_ = standard_output ? fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0)
                                : ::open(options_.path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC,
                                         options_.owner_only ? 0600 : 0666);
  struct stat facts{};
  if (descriptor_ < 0 || fstat(descriptor_, &facts) != 0) fail("create");
  regular_ = !standard_output && S_ISREG(facts.st_mode);
  if (regular_ && flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw std::runtime_error(fmt::format("another process is recording to {}", options_.path));
  }
}

fs::path RotatingFile::set_aside() {
  fs::path earlier = next_numbered(options_.path);
  if (rename(options_.path.c_str(), earlier.c_str()) != 0) fail("rename");
  close(std::exchange(descriptor_, -1));
  log::info("set {} aside as {}", options_.path, earlier.string());
  return earlier;
}

void RotatingFile::write_line(std::string_view line) {
  buffer_ += line;
  buffer_ += '\n';
  counted_bytes_ += line.size() + 1;
  if (buffer_.size() >= max_buffer_bytes) flush();
}

void RotatingFile::flush() {
  if (buffer_.empty()) return;
  if (options_.path.ends_with(".gz")) buffer_ = gzip_member(buffer_);
  if (options_.path.ends_with(".zst")) buffer_ = zstd_frame(buffer_);
  for (std::string_view rest = buffer_; !rest.empty();) {
    const ssize_t count = write(descriptor_, rest.data(), rest.size());
    if (count < 0 && errno != EINTR) fail("write to");
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
  buffer_.clear();
}

bool RotatingFile::rotation_due(Time now) const {
  const bool large = options_.rotate_bytes > 0 && counted_bytes_ >= options_.rotate_bytes;
  const bool old = options_.rotate_after > Duration::zero() && now - started_ >= options_.rotate_after;
  return regular_ && (large || old);
}

void RotatingFile::rotate() {
  flush();
  earlier_files_.push_back(set_aside());
  open();
  if (options_.keep_files == 0) earlier_files_.clear();
  if (earlier_files_.size() > options_.keep_files) {
    std::error_code already_gone;
    fs::remove(earlier_files_.front(), already_gone);
    earlier_files_.pop_front();
  }
}

void RotatingFile::end_preamble(Time now) {
  counted_bytes_ = 0;
  started_ = now;
}

}  // namespace kvatlas
