// Logging in with a NATS credentials file. libnats has a reader, but it refuses CRLF, and it tries to log in with any
// file at all, so that a wrong one shows only as the server's refusal.
#pragma once

#include <nats/nats.h>

#include <string>

namespace kvatlas {

/// Throws std::invalid_argument unless the file holds a user's JWT and seed.
void check_credentials_file(const std::string& path);

/// Each login reads the file again, so it may be replaced. `path` must outlive the connections made with `options`.
natsStatus use_credentials_file(natsOptions* options, const std::string& path);

}  // namespace kvatlas
