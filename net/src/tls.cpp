#include "net/tls.hpp"

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <filesystem>
#include <vector>

#include "base/text_file.hpp"
#include "tls_context.hpp"

namespace kvatlas::http {
namespace {

/// A distribution's bundle of every public authority has about 200 KiB.
constexpr std::size_t max_file_bytes = std::size_t{4} << 20;

using Bio = std::unique_ptr<BIO, decltype(&BIO_free)>;
using Certificate = std::unique_ptr<X509, decltype(&X509_free)>;

Bio reader_of(const std::string& text) {
  return {BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free};
}

void require(bool holds, const std::string& otherwise) {
  const char* reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  if (!holds) throw std::runtime_error(reason == nullptr ? otherwise : fmt::format("{} ({})", otherwise, reason));
}

std::string read_pem(const std::string& path) {
  if (path.empty()) return {};
  if (auto text = read_text_file(path, max_file_bytes)) return std::move(*text);
  throw std::runtime_error(fmt::format("{} is larger than 4 MiB", path));
}

std::vector<Certificate> certificates_in(const std::string& pem, const std::string& path) {
  std::vector<Certificate> found;
  const Bio reader = reader_of(pem);
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, nullptr, nullptr)) found.emplace_back(next, X509_free);
  const bool read_all = ERR_GET_REASON(ERR_peek_last_error()) == PEM_R_NO_START_LINE;
  require(read_all && !found.empty(), fmt::format("cannot read PEM certificates from {}", path));
  return found;
}

void use_identity(SSL_CTX* context, const TlsMaterial& material, const TlsFiles& files) {
  const std::vector<Certificate> chain = certificates_in(material.chain, files.cert_file);
  // With an empty passphrase, OpenSSL does not ask for one at the terminal.
  char passphrase[] = "";
  const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> key(
      PEM_read_bio_PrivateKey(reader_of(material.key).get(), nullptr, nullptr, passphrase), EVP_PKEY_free);
  require(key != nullptr, fmt::format("cannot read an unencrypted PEM key from {}", files.key_file));
  require(SSL_CTX_use_cert_and_key(context, chain.front().get(), key.get(), nullptr, 1) == 1,
          fmt::format("cannot use the certificate in {} with the key in {}", files.cert_file, files.key_file));
  for (std::size_t i = 1; i < chain.size(); ++i)
    require(SSL_CTX_add1_chain_cert(context, chain[i].get()) == 1, "cannot use the chain in " + files.cert_file);
}

}  // namespace

std::shared_ptr<const TlsMaterial> load_tls(const TlsFiles& files, const std::shared_ptr<const TlsMaterial>& before) {
  if (files.cert_file.empty() != files.key_file.empty())
    throw std::runtime_error("a certificate and its key must be given together");
  // A pipe can be read only once.
  if (std::error_code ignored; before && std::filesystem::is_other(files.key_file, ignored)) return before;
  TlsMaterial material{read_pem(files.cert_file), read_pem(files.key_file), read_pem(files.ca_file)};
  if (before && material.chain == before->chain && material.key == before->key &&
      material.authorities == before->authorities) {
    return before;
  }

  ERR_clear_error();
  material.context = {SSL_CTX_new(TLS_method()), SSL_CTX_free};
  SSL_CTX* const context = material.context.get();
  require(context != nullptr, "OpenSSL cannot be set up");
  SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
  SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
  // Without a name, a server that asks for certificates fails the handshake of a client that resumes a session.
  constexpr unsigned char name[] = "kvatlas";
  SSL_CTX_set_session_id_context(context, name, sizeof name);
  if (!files.cert_file.empty()) use_identity(context, material, files);
  if (!files.ca_file.empty()) {
    for (const Certificate& authority : certificates_in(material.authorities, files.ca_file))
      X509_STORE_add_cert(SSL_CTX_get_cert_store(context), authority.get());
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
  }
  return std::make_shared<const TlsMaterial>(std::move(material));
}

ServerTls::ServerTls(TlsFiles files) : files_(std::move(files)), current_(load_tls(files_)) {}

bool ServerTls::reread() {
  const auto before = current();
  const auto loaded = load_tls(files_, before);
  const std::lock_guard lock(mutex_);
  current_ = loaded;
  return loaded != before;
}

std::shared_ptr<const TlsMaterial> ServerTls::current() const {
  const std::lock_guard lock(mutex_);
  return current_;
}

}  // namespace kvatlas::http
