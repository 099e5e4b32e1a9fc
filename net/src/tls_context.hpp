// From PEM files to an OpenSSL context, for servers and clients alike.
#pragma once

#include "net/tls.hpp"

namespace kvatlas::http {

/// Returns `before` if the files still hold the same. With a CA file, the context verifies the other side's
/// certificate. Throws std::runtime_error, naming the file and what is wrong with it.
std::shared_ptr<const TlsMaterial> load_tls(const TlsFiles& files,
                                            const std::shared_ptr<const TlsMaterial>& before = nullptr);

}  // namespace kvatlas::http
