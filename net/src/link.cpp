#include "link.hpp"

#include "net/socket.hpp"

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>
#include <utility>

namespace kvatlas::http {
namespace {

using namespace std::chrono_literals;

constexpr Duration name_lifetime = 5s;
constexpr std::size_t max_tls_write_bytes = std::size_t{1} << 20;

std::string tls_error() {
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  ERR_clear_error();
  return reason == nullptr ? "the connection was closed" : reason;
}

Dialer::Resolved look_up(const std::string& host) {
  try {
    auto addresses = resolve(host);
    if (addresses.empty()) return {{}, fmt::format("the name {} is not known", host)};
    return {std::move(addresses), {}};
  } catch (const std::exception& error) {
    return {{}, error.what()};
  }
}

}  // namespace

Dialer::Dialer(EventLoop& loop, ClientOptions options) : loop_(loop), options_(std::move(options)) {
  if (!options_.tls_ca_file.empty()) tls_context();
}

Dialer::~Dialer() { SSL_CTX_free(tls_context_); }

SSL_CTX* Dialer::tls_context() {
  if (tls_context_ != nullptr) return tls_context_;
  // OpenSSL writes without MSG_NOSIGNAL.
  std::signal(SIGPIPE, SIG_IGN);
  SSL_CTX* context = SSL_CTX_new(TLS_client_method());
  if (context == nullptr) throw std::runtime_error("cannot set up TLS: " + tls_error());
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
  if (options_.tls_ca_file.empty()) {
    SSL_CTX_set_default_verify_paths(context);
  } else if (SSL_CTX_load_verify_locations(context, options_.tls_ca_file.c_str(), nullptr) != 1) {
    SSL_CTX_free(context);
    throw std::invalid_argument(
        fmt::format("cannot read PEM certificates from {}: {}", options_.tls_ca_file, tls_error()));
  }
  return tls_context_ = context;
}

void Dialer::resolve(const std::string& host, std::function<void(const Resolved&)> done) {
  if (is_numeric_address(host)) return done({{host}, {}});
  const Time now = Clock::now();
  std::erase_if(*names_, [&](const auto& entry) { return entry.second.waiting.empty() && entry.second.expiry < now; });
  const auto [place, is_new] = names_->try_emplace(host);
  Name& name = place->second;
  if (!is_new && name.waiting.empty()) return done(name.resolved);
  if (is_new) {
    // getaddrinfo cannot be cancelled, so nobody waits for this thread.
    std::thread([host, post = loop_.poster(), weak = std::weak_ptr(names_)] {
      post([host, weak, resolved = look_up(host)] {
        const auto names = weak.lock();
        if (!names) return;
        const Time expiry = resolved.addresses.empty() ? Time() : Clock::now() + name_lifetime;
        const Name before = std::exchange((*names)[host], {resolved, expiry});
        for (const auto& waiter : before.waiting) waiter(resolved);
      });
    }).detach();
  }
  name.waiting.push_back(std::move(done));
}

Link::Link(Dialer& dialer, Url url)
    : timer(dialer.loop()),
      dialer_(dialer),
      url_(std::move(url)),
      watch_(dialer.loop(), [this](unsigned ready) { on_ready(ready); }) {}

Link::~Link() { close(); }

void Link::close() {
  user = nullptr;
  timer.cancel();
  SSL_free(std::exchange(tls_, nullptr));
  watch_.close();
}

void Link::connect() {
  timer.start(dialer_.options().connect_timeout, [this] { fail_to_connect("timed out"); });
  dialer_.resolve(url_.address.host, [weak = weak_from_this()](const Dialer::Resolved& resolved) {
    const auto link = weak.lock();
    if (!link || link->user == nullptr) return;
    link->addresses_.assign(resolved.addresses.rbegin(), resolved.addresses.rend());
    link->failure_ = resolved.failure;
    link->try_next_address();
  });
}

void Link::try_next_address() {
  while (!addresses_.empty()) {
    const int fd = start_connecting({addresses_.back(), url_.address.port});
    if (fd < 0) failure_ = error_text(errno);
    addresses_.pop_back();
    if (fd < 0) continue;
    watch_.open(fd);
    return watch_.want(Watch::writable);
  }
  fail_to_connect(failure_);
}

void Link::fail_to_connect(const std::string& reason) {
  watch_.close();
  addresses_.clear();
  timer.start(0s, [this, message = "cannot connect: " + reason] {
    const auto self = shared_from_this();
    user->on_connect_failure(message);
  });
}

void Link::on_ready(unsigned ready) {
  const auto self = shared_from_this();
  switch (state_) {
    case State::connecting:
      return on_tcp_result();
    case State::handshaking:
      return handshake();
    case State::connected:
      return user->on_ready(*this, ready);
  }
}

void Link::on_tcp_result() {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(watch_.fd(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) {
    failure_ = error_text(error);
    return try_next_address();
  }
  if (!url_.tls) return on_connected();
  tls_ = SSL_new(dialer_.tls_context());
  const std::string& host = url_.address.host;
  const bool prepared =
      tls_ != nullptr && SSL_set_fd(tls_, watch_.fd()) == 1 &&
      (is_numeric_address(host) ? X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(tls_), host.c_str()) == 1
                                : SSL_set_tlsext_host_name(tls_, host.c_str()) && SSL_set1_host(tls_, host.c_str()));
  if (!prepared) return fail_to_connect("TLS: " + tls_error());
  state_ = State::handshaking;
  handshake();
}

void Link::handshake() {
  ERR_clear_error();
  const int outcome = SSL_get_error(tls_, SSL_connect(tls_));
  if (outcome == SSL_ERROR_NONE) return on_connected();
  if (outcome == SSL_ERROR_WANT_READ) return watch_.want(Watch::readable);
  if (outcome == SSL_ERROR_WANT_WRITE) return watch_.want(Watch::writable);
  const long verdict = SSL_get_verify_result(tls_);
  fail_to_connect(verdict == X509_V_OK
                      ? "TLS: " + tls_error()
                      : fmt::format("its TLS certificate is not trusted: {}", X509_verify_cert_error_string(verdict)));
}

void Link::on_connected() {
  state_ = State::connected;
  timer.cancel();
  failure_.clear();
  user->on_ready(*this, Watch::writable);
}

void Link::want(unsigned interest) {
  if (state_ == State::connected) watch_.want(interest);
}

bool Link::closed_before_delivery() const {
  int unacknowledged = 0;
  return failure_.empty() && ioctl(watch_.fd(), TIOCOUTQ, &unacknowledged) == 0 && unacknowledged > 0;
}

std::ptrdiff_t Link::tls_result(int result) {
  if (result > 0) return result;
  const int outcome = SSL_get_error(tls_, result);
  if (outcome == SSL_ERROR_WANT_READ || outcome == SSL_ERROR_WANT_WRITE) return 0;
  if (outcome != SSL_ERROR_ZERO_RETURN) failure_ = "TLS: " + tls_error();
  return closed;
}

std::ptrdiff_t Link::read(std::span<char> space) {
  if (tls_ != nullptr) {
    ERR_clear_error();
    return tls_result(SSL_read(tls_, space.data(), static_cast<int>(space.size())));
  }
  const ssize_t size = recv(watch_.fd(), space.data(), space.size(), 0);
  if (size > 0) return size;
  if (size < 0 && would_block()) return 0;
  if (size < 0) failure_ = error_text(errno);
  return closed;
}

std::ptrdiff_t Link::write(std::string_view first, std::string_view second) {
  if (tls_ != nullptr) {
    const std::string_view part = (first.empty() ? second : first).substr(0, max_tls_write_bytes);
    ERR_clear_error();
    return tls_result(SSL_write(tls_, part.data(), static_cast<int>(part.size())));
  }
  iovec pieces[] = {{const_cast<char*>(first.data()), first.size()}, {const_cast<char*>(second.data()), second.size()}};
  msghdr message{};
  message.msg_iov = pieces;
  message.msg_iovlen = 2;
  const ssize_t size = sendmsg(watch_.fd(), &message, MSG_NOSIGNAL);
  if (size >= 0) return size;
  if (would_block()) return 0;
  failure_ = error_text(errno);
  return closed;
}

}  // namespace kvatlas::http
