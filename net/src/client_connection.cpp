#include "client_connection.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/error.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/write.hpp>

#include "base/log.hpp"
#include "tls_context.hpp"

namespace kvatlas::http {
namespace {

using namespace std::chrono_literals;

constexpr Duration name_lifetime = 5s;
constexpr Duration tls_files_lifetime = 1s;
constexpr std::size_t max_write_bytes = std::size_t{1} << 20;

bool is_numeric(const std::string& host) {
  ErrorCode error;
  asio::ip::make_address(host, error);
  return !error;
}

void throw_if_starved(const ErrorCode& error) {
  constexpr int shortages[] = {EMFILE, ENFILE, ENOBUFS, ENOMEM};
  if (error.category() != asio::error::get_system_category() || std::ranges::count(shortages, error.value()) == 0)
    return;
  throw CallFailed("cannot open a connection: " + error.message(), Mishap::starved);
}

}  // namespace

struct ClientConnection::Tls : asio::ssl::stream<Socket&> {
  using stream::stream;
  std::array<char, 16384> record;
};

ClientConnection::ClientConnection(ConnectionPool& pool)
    : pool_(pool), socket_(pool.loop.context()), writing_ended_(pool.loop) {}

ClientConnection::~ClientConnection() = default;

void ClientConnection::close() {
  closed_ = true;
  if (lookup_) lookup_->changed.cancel();
  ErrorCode ignored;
  socket_.close(ignored);
}

Task<std::string> ClientConnection::connect(const Url& url) {
  Timer limit(pool_.loop);
  limit.start(pool_.options.connect_timeout, [this] { close(); });
  std::string failure = co_await connect_socket(url.address);
  if (failure.empty() && url.tls) failure = co_await shake_hands(url.address.host);
  co_return closed_ ? "timed out" : failure;
}

Task<std::string> ClientConnection::connect_socket(const HostPort& address) {
  ErrorCode error;
  lookup_ = pool_.look_up(address.host);
  while (!lookup_->finished && !closed_) co_await lookup_->changed.async_wait(into(error));
  // Without a descriptor, the C library reports that a name is unknown.
  if (lookup_->error) socket_.open(tcp::v4(), error);
  throw_if_starved(error);
  if (lookup_->error == asio::error::host_not_found) co_return fmt::format("the name {} is not known", address.host);
  if (lookup_->error) co_return fmt::format("cannot resolve {}: {}", address.host, lookup_->error.message());

  for (const asio::ip::address& ip : lookup_->addresses) {
    const tcp::endpoint endpoint(ip, address.port);
    socket_.close(error);
    if (!closed_) socket_.open(endpoint.protocol(), error);
    throw_if_starved(error);
    if (closed_ || error) continue;
    tune_socket(socket_.native_handle());
    socket_.non_blocking(true, error);
    co_await socket_.async_connect(endpoint, into(error));
    address_ = ip;
    if (!error) co_return "";
    throw_if_starved(error);
    // For IPv6 this error may also mean that the machine has no such address at all.
    if (ip.is_v4() && error.value() == EADDRNOTAVAIL)
      throw CallFailed("has no free port for a connection", Mishap::starved);
  }
  co_return error.message();
}

Task<std::string> ClientConnection::shake_hands(const std::string& host) {
  // Asio's context takes over a reference, and the session gets one of its own.
  SSL_CTX* const shared = pool_.tls().context.get();
  SSL_CTX_up_ref(shared);
  asio::ssl::context context(shared);
  tls_ = std::make_unique<Tls>(socket_, context);
  tls_->set_verify_mode(asio::ssl::verify_peer);
  SSL* session = tls_->native_handle();
  const bool expects_host =
      is_numeric(host) ? X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host.c_str()) == 1
                       : SSL_set_tlsext_host_name(session, host.c_str()) && SSL_set1_host(session, host.c_str());
  if (!expects_host) co_return "TLS: the host's name cannot be checked";
  ErrorCode error;
  co_await tls_->async_handshake(Tls::client, into(error));
  if (const long verdict = SSL_get_verify_result(session); verdict != X509_V_OK) {
    co_return fmt::format("its TLS certificate is not trusted: {}", X509_verify_cert_error_string(verdict));
  }
  co_return error ? "TLS: " + error.message() : "";
}

void ClientConnection::start_writing(std::string_view head, std::string_view body) {
  std::array<asio::const_buffer, 2> parts{asio::buffer(head), asio::buffer(body)};
  if (ErrorCode ignored; !tls_) {
    // The socket usually takes all of it at once. If this fails, so does the write below.
    const std::size_t sent = socket_.write_some(parts, ignored);
    parts = {parts[0] + sent, parts[1] + (sent - std::min(sent, head.size()))};
  }
  if (asio::buffer_size(parts) == 0) return;

  writing_ = Writing::under_way;
  const auto next_size = [this](ErrorCode error, std::size_t) {
    return error || writing_ == Writing::stopping ? 0 : max_write_bytes;
  };
  const auto ended = [this, size = asio::buffer_size(parts)](ErrorCode, std::size_t written) {
    writing_ = written == size ? Writing::done : Writing::failed;
    writing_ended_.notify();
  };
  tls_ ? asio::async_write(*tls_, parts, next_size, ended) : asio::async_write(socket_, parts, next_size, ended);
}

Task<bool> ClientConnection::stop_writing() {
  if (writing_ == Writing::under_way) writing_ = Writing::stopping;
  // TLS may start one more write on the socket after a cancellation, so that is repeated until it takes.
  for (ErrorCode ignored; writing_ == Writing::stopping;) {
    socket_.cancel(ignored);
    co_await writing_ended_.wait(std::stop_token(), 10ms);
  }
  co_return writing_ == Writing::done;
}

void ClientConnection::start_reading(Reader& reader, bool in_bulk) {
  if (tls_) {
    return tls_->async_read_some(asio::buffer(tls_->record), [this, &reader](ErrorCode error, std::size_t size) {
      reader.on_read(error == asio::ssl::error::stream_truncated ? asio::error::eof : error,
                     {tls_->record.data(), size});
    });
  }
  socket_.async_read_some(asio::buffer(buffer_), [this, &reader, in_bulk](ErrorCode error, std::size_t size) {
    if (size < buffer_.size() || !in_bulk) return reader.on_read(error, {buffer_.data(), size});
    // More is probably waiting. It is fetched at once, into a buffer that all connections of the loop share.
    thread_local std::vector<char> shared(32768);
    std::ranges::copy(buffer_, shared.begin());
    ErrorCode second;
    size += socket_.read_some(asio::buffer(shared) + size, second);
    reader.on_read(second == asio::error::would_block ? error : second, {shared.data(), size});
  });
}

bool ClientConnection::is_quiet() {
  char byte = 0;
  ErrorCode error;
  socket_.receive(asio::buffer(&byte, 1), Socket::message_peek, error);
  return error == asio::error::would_block;
}

bool ClientConnection::closed_before_delivery() {
  int unacknowledged = 0;
  return ioctl(socket_.native_handle(), TIOCOUTQ, &unacknowledged) == 0 && unacknowledged > 0;
}

ConnectionPool::ConnectionPool(EventLoop& event_loop, ClientOptions client_options)
    : loop(event_loop), options(std::move(client_options)) {
  try {
    const TlsFiles& files = options.tls;
    if (!files.ca_file.empty() || !files.cert_file.empty() || !files.key_file.empty()) read_tls_files();
  } catch (const std::runtime_error& error) {
    throw std::invalid_argument(error.what());
  }
}

ConnectionPool::~ConnectionPool() = default;

std::unique_ptr<ClientConnection> ConnectionPool::take(const std::string& origin) {
  const auto place = idle_.find(origin);
  while (place != idle_.end() && !place->second.empty()) {
    auto connection = std::move(place->second.back());
    place->second.pop_back();
    if (Clock::now() - connection->idle_since < options.idle_timeout && connection->is_quiet()) return connection;
  }
  return nullptr;
}

void ConnectionPool::keep(const std::string& origin, std::unique_ptr<ClientConnection> connection) {
  if (idle_.empty()) sweep_timer_.start(options.idle_timeout / 4, [this] { close_stale(); });
  connection->idle_since = Clock::now();
  auto& connections = idle_[origin];
  if (connections.size() < options.max_idle_per_origin) connections.push_back(std::move(connection));
}

void ConnectionPool::close_stale() {
  const Time oldest = Clock::now() - options.idle_timeout;
  for (auto& [origin, connections] : idle_) {
    std::erase_if(connections, [&](const auto& connection) { return connection->idle_since < oldest; });
  }
  std::erase_if(idle_, [](const auto& entry) { return entry.second.empty(); });
  if (!idle_.empty()) sweep_timer_.start(options.idle_timeout / 4, [this] { close_stale(); });
}

std::shared_ptr<NameLookup> ConnectionPool::look_up(const std::string& host) {
  const Time now = Clock::now();
  std::erase_if(lookups_, [&](const auto& entry) {
    return entry.second->finished && (entry.second->error || now - *entry.second->finished > name_lifetime);
  });
  if (const auto known = lookups_.find(host); known != lookups_.end()) return known->second;

  const auto lookup = std::make_shared<NameLookup>(Alarm(loop.context(), Time::max()));
  if (is_numeric(host)) {
    lookup->addresses = {asio::ip::make_address(host)};
    lookup->finished = now;
    return lookup;
  }
  resolver_.async_resolve(host, "0", tcp::resolver::numeric_service, [lookup](ErrorCode error, const auto& found) {
    for (const auto& entry : found) lookup->addresses.push_back(entry.endpoint().address());
    lookup->error = error;
    lookup->finished = Clock::now();
    lookup->changed.cancel();
  });
  return lookups_[host] = lookup;
}

void ConnectionPool::read_tls_files() {
  tls_read_ = Clock::now();
  auto loaded = load_tls(options.tls, tls_);
  if (loaded != tls_ && options.tls.ca_file.empty()) SSL_CTX_set_default_verify_paths(loaded->context.get());
  tls_ = std::move(loaded);
}

const TlsMaterial& ConnectionPool::tls() {
  try {
    if (!tls_ || Clock::now() - tls_read_ >= tls_files_lifetime) read_tls_files();
  } catch (const std::runtime_error& error) {
    if (!tls_) throw;
    log::warn("the old TLS files stay in use: {}", error.what());
  }
  return *tls_;
}

}  // namespace kvatlas::http
