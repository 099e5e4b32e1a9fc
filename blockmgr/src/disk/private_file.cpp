#include "private_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

namespace kvatlas::blockmgr {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

/// A lock belongs to every copy of its descriptor, so a forked child closes its copies at once.
struct LockedFiles {
  std::mutex mutex;
  std::set<int*> descriptors;
};

LockedFiles& locked_files() {
  // It is never destroyed, because a file may be closed while the process exits.
  static auto* const files = [] {
    pthread_atfork([] { locked_files().mutex.lock(); }, [] { locked_files().mutex.unlock(); },
                   [] {
                     for (int* descriptor : locked_files().descriptors) close(std::exchange(*descriptor, -1));
                     locked_files().mutex.unlock();
                   });
    return new LockedFiles;
  }();
  return *files;
}

/// Empty if the file is now private and locked.
std::string why_not_ours(int descriptor) {
  struct stat status{};
  if (descriptor < 0 && errno == ELOOP) return "it is a symbolic link; link the folder instead";
  if (descriptor < 0 || fstat(descriptor, &status) != 0) return last_error();
  if (!S_ISREG(status.st_mode) || status.st_uid != geteuid()) return "it is not a regular file of this user";
  if (flock(descriptor, LOCK_EX | LOCK_NB) != 0) {
    return errno == EWOULDBLOCK ? "another engine is using it; give each engine a folder of its own" : last_error();
  }
  return fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 ? "" : last_error();
}

}  // namespace

PrivateFile::PrivateFile(std::string path) : path_(std::move(path)) {
  const std::lock_guard no_fork(locked_files().mutex);
  descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
  const std::string problem = why_not_ours(descriptor_);
  if (problem.empty()) {
    locked_files().descriptors.insert(&descriptor_);
    return;
  }
  if (descriptor_ >= 0) close(descriptor_);
  throw std::runtime_error(fmt::format("the disk tier cannot use {}: {}", path_, problem));
}

PrivateFile::~PrivateFile() {
  const std::lock_guard no_fork(locked_files().mutex);
  locked_files().descriptors.erase(&descriptor_);
  flock(descriptor_, LOCK_UN);  // a child that has only just been started may still have its copy
  close(descriptor_);
}

std::uint64_t PrivateFile::size() const {
  struct stat status{};
  return fstat(descriptor_, &status) == 0 ? static_cast<std::uint64_t>(status.st_size) : 0;
}

void PrivateFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return;
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
}

bool PrivateFile::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    offset += static_cast<std::uint64_t>(count);
    bytes = bytes.subspan(static_cast<std::size_t>(count));
  }
  return true;
}

void PrivateFile::shrink(std::uint64_t bytes) const {
  if (size() <= bytes) return;
  if (ftruncate(descriptor_, static_cast<off_t>(bytes)) != 0 || fdatasync(descriptor_) != 0) {
    throw std::runtime_error(fmt::format("the disk tier cannot shorten {}: {}", path_, last_error()));
  }
}

void make_private_folder(const std::string& path) {
  std::filesystem::path folder = std::filesystem::absolute(path);
  if (!folder.has_filename()) folder = folder.parent_path();
  std::error_code ignored;  // mkdir names the cause.
  std::filesystem::create_directories(folder.parent_path(), ignored);
  if (mkdir(folder.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    throw std::runtime_error(fmt::format("the disk tier cannot create {}: {}", path, last_error()));
  }
}

}  // namespace kvatlas::blockmgr
