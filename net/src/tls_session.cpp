#include "tls_session.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

namespace kvatlas::http {

TlsSession::TlsSession(const TlsMaterial& material) : ssl_(SSL_new(material.context.get()), SSL_free) {
  if (!ssl_) throw std::bad_alloc();
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  SSL_set_accept_state(ssl_.get());
}

void TlsSession::receive(std::string_view encrypted) {
  BIO_write(SSL_get_rbio(ssl_.get()), encrypted.data(), static_cast<int>(encrypted.size()));
}

std::size_t TlsSession::read(std::span<char> space) {
  std::size_t total = 0;
  while (total < space.size() && !has_ended_) {
    ERR_clear_error();
    if (std::size_t size = 0; SSL_read_ex(ssl_.get(), space.data() + total, space.size() - total, &size) == 1) {
      total += size;
    } else if (SSL_get_error(ssl_.get(), 0) == SSL_ERROR_WANT_READ) {
      break;
    } else {
      has_ended_ = true;
    }
  }
  collect_output();
  return total;
}

bool TlsSession::has_input() const {
  return SSL_pending(ssl_.get()) > 0 || BIO_ctrl_pending(SSL_get_rbio(ssl_.get())) > 0;
}

bool TlsSession::has_client_certificate() const { return SSL_get0_peer_certificate(ssl_.get()) != nullptr; }

// OpenSSL's buffer never shrinks, so it gets one record at a time.
void TlsSession::write(std::string_view data) {
  for (std::size_t size = 0; !data.empty(); data.remove_prefix(size)) {
    const std::string_view record = data.substr(0, SSL3_RT_MAX_PLAIN_LENGTH);
    if (SSL_write_ex(ssl_.get(), record.data(), record.size(), &size) != 1) {
      has_ended_ = true;
      return;
    }
    collect_output();
  }
}

void TlsSession::say_goodbye() {
  if (SSL_is_init_finished(ssl_.get())) SSL_shutdown(ssl_.get());
  collect_output();
}

void TlsSession::collect_output() {
  BIO* const buffer = SSL_get_wbio(ssl_.get());
  const std::size_t size = BIO_ctrl_pending(buffer);
  output_.resize(output_.size() + size);
  BIO_read(buffer, output_.data() + output_.size() - size, static_cast<int>(size));
}

}  // namespace kvatlas::http
