#include "relay/checkpoint_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <fstream>

#include "base/environment.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {

namespace fs = std::filesystem;

fs::path default_checkpoint_path(const std::string& name_space, const SourceKey& key, const std::string& endpoint) {
  const std::string home = environment_or("HOME");
  const fs::path state = environment_or("XDG_STATE_HOME", home.empty() ? "" : home + "/.local/state");
  if (state.empty()) return {};
  std::uint64_t hash = key.dp_rank;
  for (const std::string& part : {name_space, key.model, key.routing_group, key.worker, endpoint})
    hash = hash_bytes(part, hash);
  return state / "kvatlas" / fmt::format("relay-{:016x}.checkpoint", hash);
}

std::string read_checkpoint_file(const fs::path& path) {
  constexpr std::uintmax_t max_bytes = std::uintmax_t{4} << 30;
  if (!fs::exists(path)) return {};
  const std::uintmax_t size = fs::file_size(path);
  if (size > max_bytes) throw std::runtime_error("it is larger than 4 GiB");
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(size))) {
    throw std::system_error(errno, std::generic_category());
  }
  return bytes;
}

// There is no fsync: whatever takes the machine down takes the engine's cache too, and the checksum shows a torn file.
void write_checkpoint_file(const fs::path& path, std::string_view bytes) {
  if (path.has_parent_path()) fs::create_directories(path.parent_path());
  std::string draft = path.string() + ".new";
  unlink(draft.c_str());
  const int file = open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  if (file < 0) throw std::system_error(errno, std::generic_category());
  int error = 0;
  while (!bytes.empty() && error == 0) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written >= 0) bytes.remove_prefix(written);
    if (written < 0 && errno != EINTR) error = errno;
  }
  if (close(file) != 0 && error == 0) error = errno;
  if (error == 0 && rename(draft.c_str(), path.c_str()) != 0) error = errno;
  if (error == 0) return;
  unlink(draft.c_str());
  throw std::system_error(error, std::generic_category());
}

}  // namespace kvatlas
