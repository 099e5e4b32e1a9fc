#include "base/secret.hpp"

#include <atomic>
#include <filesystem>
#include <mutex>
#include <set>

#include "base/environment.hpp"

namespace kvatlas {
namespace {

constexpr std::string_view scheme = "Bearer ";

}  // namespace

struct Secret::State {
  void set(std::string_view value) {
    const std::lock_guard lock(mutex);
    current = &*bearers.insert(std::string(scheme).append(value)).first;
  }

  std::string path;
  std::mutex mutex;
  /// Old values are kept, because a request in flight may still refer to one. Only a rotation adds to them.
  std::set<std::string> bearers;
  std::atomic<const std::string*> current{nullptr};
};

Secret::Secret(std::string_view value) {
  if (value.empty()) return;
  state_ = std::make_shared<State>();
  state_->set(value);
}

Secret Secret::from_file(std::string path) {
  Secret secret(read_secret_file(path));
  secret.state_->path = std::move(path);
  return secret;
}

std::string_view Secret::value() const { return empty() ? std::string_view() : bearer().substr(scheme.size()); }

std::string_view Secret::bearer() const { return empty() ? std::string_view() : *state_->current.load(); }

void Secret::reread() const {
  // A pipe can be read only once.
  if (std::error_code ignored; empty() || state_->path.empty() || std::filesystem::is_other(state_->path, ignored))
    return;
  state_->set(read_secret_file(state_->path));
}

}  // namespace kvatlas
