// A token or key that can be replaced while the service runs.
//
// Copies share one value, so rereading any of them changes all. Every method is thread-safe, and reading takes no lock.
// A secret that is set never becomes empty, so a bad file cannot leave a route unguarded.
#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace kvatlas {

class Secret {
 public:
  Secret() = default;
  explicit Secret(std::string_view value);
  /// Throws std::runtime_error as read_secret_file() does.
  static Secret from_file(std::string path);

  bool empty() const { return state_ == nullptr; }
  /// The views that these two return stay valid for as long as the secret, even after it is reread.
  std::string_view value() const;
  /// The value of an Authorization header that carries the secret; empty if the secret is.
  std::string_view bearer() const;

  /// Reads the file again, if the secret came from one. Throws std::runtime_error, and then keeps the old value.
  void reread() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvatlas
