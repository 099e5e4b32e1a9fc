// A server's certificate, which can be renewed while the server runs.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "net/options.hpp"

struct ssl_ctx_st;

namespace kvatlas::http {

/// What the files held at one moment, once it has been found to fit together.
struct TlsMaterial {
  /// In PEM. The authorities are empty unless clients' certificates are checked.
  std::string chain;
  std::string key;
  std::string authorities;
  /// OpenSSL's form of the same.
  std::shared_ptr<ssl_ctx_st> context;
};

/// Each new connection uses the latest material, and open ones keep theirs. It is thread-safe.
class ServerTls {
 public:
  /// Throws std::runtime_error, naming the file and what is wrong with it.
  explicit ServerTls(TlsFiles files);

  /// Returns whether the files have changed. Throws as the constructor does, and then keeps the old material.
  bool reread();
  /// Never null.
  std::shared_ptr<const TlsMaterial> current() const;
  bool checks_clients() const { return !files_.ca_file.empty(); }

 private:
  const TlsFiles files_;
  mutable std::mutex mutex_;
  std::shared_ptr<const TlsMaterial> current_;
};

}  // namespace kvatlas::http
