#include "stream.hpp"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <thread>
#include <tuple>

namespace kvatlas::blockmgr::peer {
namespace {

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

/// Null if there is no such host.
Addresses look_up(const HostPort& address, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found);
  return {found, freeaddrinfo};
}

void switch_on(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

[[noreturn]] void fail(int cause) { throw Error(FetchOutcome::unreachable, std::generic_category().message(cause)); }

/// OpenSSL writes without MSG_NOSIGNAL, and the process is the engine's. Streams are used only on kvatlas's own
/// threads.
void ignore_broken_pipes() {
  thread_local const int once = [] {
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGPIPE);
    return pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  }();
  std::ignore = once;
}

unsigned copy_key(SSL* tls, unsigned char* key) {
  const auto& digest = *static_cast<const Digest*>(SSL_get_app_data(tls));
  std::ranges::copy(digest, key);
  return sizeof digest;
}

SSL_CTX* tls_context() {
  static SSL_CTX* const context = [] {
    SSL_CTX* const made = SSL_CTX_new(TLS_method());
    if (made == nullptr) throw std::runtime_error("OpenSSL cannot set TLS up");
    SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(made, 0);
    SSL_CTX_set_read_ahead(made, 1);
    SSL_CTX_set_psk_server_callback(
        made, [](SSL* tls, const char*, unsigned char* key, unsigned) { return copy_key(tls, key); });
    SSL_CTX_set_psk_client_callback(made,
                                    [](SSL* tls, const char*, char* name, unsigned, unsigned char* key, unsigned) {
                                      std::ranges::copy("kvatlas", name);
                                      return copy_key(tls, key);
                                    });
    return made;
  }();
  return context;
}

}  // namespace

Stream::~Stream() {
  SSL_free(tls_);
  close(socket_);
}

std::unique_ptr<Stream> Stream::dial(const HostPort& address, Time deadline) {
  const Addresses found = look_up(address, AI_NUMERICHOST);
  if (!found) fail(EDESTADDRREQ);
  const int socket = ::socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (socket < 0) fail(errno);
  auto stream = std::make_unique<Stream>(socket);
  stream->set_deadline(deadline);
  switch_on(socket, IPPROTO_TCP, TCP_NODELAY);
  // If the connection fails later, the first send says why.
  if (connect(socket, found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS) fail(errno);
  return stream;
}

void Stream::start_tls(Side side, const Digest& key) {
  tls_key_ = key;
  tls_ = SSL_new(tls_context());
  if (tls_ == nullptr || SSL_set_fd(tls_, socket_) != 1) fail(ENOMEM);
  SSL_set_app_data(tls_, &tls_key_);
  // No authority is trusted, so a server that shows a certificate in place of the key is refused.
  if (side == Side::client) SSL_set_verify(tls_, SSL_VERIFY_PEER, nullptr);
  ignore_broken_pipes();
  while (!has_succeeded(side == Side::client ? SSL_connect(tls_) : SSL_accept(tls_))) {
  }
}

void Stream::send(std::span<iovec> parts) { move(parts, true); }
void Stream::receive(std::span<iovec> parts) { move(parts, false); }

void Stream::move(std::span<iovec> parts, bool sending) {
  if (tls_ != nullptr) ignore_broken_pipes();
  for (std::size_t moved = 0;;) {
    for (; !parts.empty() && moved >= parts.front().iov_len; parts = parts.subspan(1)) moved -= parts.front().iov_len;
    if (parts.empty()) return;
    iovec& part = parts.front();
    part = {static_cast<std::byte*>(part.iov_base) + moved, part.iov_len - moved};

    if (Clock::now() >= deadline_) throw Error(FetchOutcome::late, "the time ran out");
    if (tls_ == nullptr) {
      moved = move_plainly(parts, sending);
    } else if (!has_succeeded(sending ? SSL_write_ex(tls_, part.iov_base, part.iov_len, &moved)
                                      : SSL_read_ex(tls_, part.iov_base, part.iov_len, &moved))) {
      moved = 0;
    }
  }
}

std::size_t Stream::move_plainly(std::span<iovec> parts, bool sending) {
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  const ssize_t moved = sending ? sendmsg(socket_, &message, MSG_NOSIGNAL) : recvmsg(socket_, &message, 0);
  if (moved > 0) return static_cast<std::size_t>(moved);
  if (moved == 0) throw Error(FetchOutcome::unreachable, "the connection was closed");
  if (errno != EAGAIN && errno != EINTR) fail(errno);
  wait_for(sending ? POLLOUT : POLLIN);
  return 0;
}

bool Stream::has_succeeded(int result) {
  if (result == 1) return true;
  const int cause = SSL_get_error(tls_, result);
  if (cause == SSL_ERROR_WANT_READ || cause == SSL_ERROR_WANT_WRITE) {
    wait_for(cause == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT);
    return false;
  }
  const char* const reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  throw Error(FetchOutcome::unreachable, fmt::format("TLS: {}", reason != nullptr ? reason : "the connection broke"));
}

void Stream::wait_for(short events) const {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
  pollfd item{socket_, events, 0};
  if (poll(&item, 1, static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, INT_MAX))) == 0) {
    throw Error(FetchOutcome::late, "the time ran out");
  }
}

void Stream::shut_down() const { shutdown(socket_, SHUT_RDWR); }

Listener::Listener(const HostPort& address) {
  const Addresses found = look_up(address, 0);
  std::array<char, NI_MAXHOST> host{};
  if (found) getnameinfo(found->ai_addr, found->ai_addrlen, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  address_.host = host.data();
  if (!found || address_.host == "0.0.0.0" || address_.host == "::") {
    throw std::invalid_argument(fmt::format(
        "peers cannot reach a worker at {}; give this machine's own address on their network", address.text()));
  }
  socket_ = socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
  switch_on(socket_, SOL_SOCKET, SO_REUSEADDR);
  switch_on(socket_, IPPROTO_TCP, TCP_NODELAY);
  socklen_t size = found->ai_addrlen;
  if (bind(socket_, found->ai_addr, size) != 0 || listen(socket_, SOMAXCONN) != 0 ||
      getsockname(socket_, found->ai_addr, &size) != 0) {
    const int cause = errno;
    close(socket_);
    throw std::system_error(cause, std::generic_category(), "cannot listen for peers at " + address.text());
  }
  // The port lies at the same place in an address of either family.
  address_.port = ntohs(reinterpret_cast<const sockaddr_in*>(found->ai_addr)->sin_port);
}

Listener::~Listener() { close(socket_); }

std::unique_ptr<Stream> Listener::accept() const {
  while (true) {
    const int accepted = accept4(socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (accepted >= 0) return std::make_unique<Stream>(accepted);
    if (errno == EINVAL) return nullptr;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));  // the process may be out of descriptors
  }
}

void Listener::shut_down() const { shutdown(socket_, SHUT_RDWR); }

}  // namespace kvatlas::blockmgr::peer
