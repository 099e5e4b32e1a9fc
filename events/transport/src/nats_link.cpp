#include "nats_link.hpp"

#include <nats/nats.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/address.hpp"
#include "base/json_text.hpp"
#include "base/log.hpp"
#include "nats_credentials.hpp"

namespace kvatlas {
namespace {

constexpr int connect_timeout_ms = 1500;
constexpr int write_deadline_ms = 1500;
constexpr int flush_timeout_ms = 1000;
// A paused or cut-off server is left for another after three seconds, before indexers call the worker silent.
constexpr int ping_interval_ms = 1000;
constexpr int max_pings_out = 2;
constexpr int max_pending_bytes = 64 << 20;
constexpr int max_pending_messages = 1 << 19;
// The name only labels the connection in the server's monitoring, and the whole CONNECT line must fit into 4 KiB.
constexpr std::size_t max_name_bytes = 200;

using OptionsHandle = std::unique_ptr<natsOptions, decltype(&natsOptions_Destroy)>;

// libnats words its errors as "(file.c:12): text".
std::string explain(natsStatus status) {
  const char* detail = nats_GetLastError(nullptr);
  const char* const text = detail == nullptr ? nullptr : std::strstr(detail, "): ");
  return text == nullptr ? natsStatus_GetText(status) : text + 3;
}

void require(natsStatus status, std::string_view what) {
  if (status != NATS_OK) throw std::invalid_argument(fmt::format("cannot use {}: {}", what, explain(status)));
}

// libnats pastes names and secrets into the JSON of its CONNECT line as they are.
std::string escaped(std::string_view text) {
  const std::string quoted = json_string(text);
  return quoted.substr(1, quoted.size() - 2);
}

bool wants_tls(const NatsOptions& options) {
  return options.url.find("tls://") != std::string::npos || !options.tls_ca_file.empty() ||
         !options.tls_cert_file.empty();
}

OptionsHandle make_options(const NatsOptions& options) {
  natsOptions* raw = nullptr;
  require(natsOptions_Create(&raw), "libnats");
  OptionsHandle handle(raw, natsOptions_Destroy);
  // Reconnecting is the caller's job. libnats would buffer stale messages meanwhile, and give up after a refusal.
  natsOptions_SetAllowReconnect(raw, false);
  natsOptions_SetSendAsap(raw, true);
  natsOptions_SetTimeout(raw, connect_timeout_ms);
  natsOptions_SetWriteDeadline(raw, write_deadline_ms);
  natsOptions_SetPingInterval(raw, ping_interval_ms);
  natsOptions_SetMaxPingsOut(raw, max_pings_out);
  natsOptions_DisableNoResponders(raw, true);
  natsOptions_SetErrorHandler(raw, [](natsConnection*, natsSubscription*, natsStatus, void*) {}, nullptr);

  if (!options.token.empty()) natsOptions_SetToken(raw, escaped(options.token).c_str());
  if (!options.user.empty())
    natsOptions_SetUserInfo(raw, escaped(options.user).c_str(), escaped(options.password).c_str());
  if (!options.credentials_file.empty()) {
    require(use_credentials_file(raw, options.credentials_file), options.credentials_file);
  }
  if (wants_tls(options)) require(natsOptions_SetSecure(raw, true), "TLS");
  if (!options.tls_ca_file.empty()) {
    require(natsOptions_LoadCATrustedCertificates(raw, options.tls_ca_file.c_str()), options.tls_ca_file);
  }
  if (!options.tls_cert_file.empty()) {
    require(natsOptions_LoadCertificatesChain(raw, options.tls_cert_file.c_str(), options.tls_key_file.c_str()),
            options.tls_cert_file + " with " + options.tls_key_file);
  }
  return handle;
}

std::string_view host_of(std::string_view address) {
  if (address.starts_with('[')) return address.substr(0, address.find(']') + 1);
  return address.substr(0, address.find(':'));
}

/// The names of which a server's certificate must have one. A cluster announces its servers by address, while their
/// certificates are usually for the name by which clients know the cluster.
std::vector<std::string> certificate_names(const NatsOptions& options, const std::string& url) {
  std::vector<std::string> urls = split_nats_urls(options.url);
  if (std::ranges::count(urls, url) > 0) urls.clear();
  urls.push_back(url);
  std::vector<std::string> names;
  for (const std::string& each : urls) {
    std::string name(host_of(address_of(each)));
    std::erase_if(name, [](char c) { return c == '[' || c == ']'; });
    if (std::ranges::count(names, name) == 0) names.push_back(std::move(name));
  }
  return names;
}

bool well_formed(std::string_view url) {
  if (url.find("://") != std::string_view::npos && !url.starts_with("nats://") && !url.starts_with("tls://"))
    return false;
  const std::string_view address = address_of(url);
  const std::string_view host = host_of(address);
  if (host.empty() || host.find_first_of("/ \t\r\n") != std::string_view::npos) return false;
  if (host.size() == address.size()) return true;
  std::uint16_t port = 0;
  const auto [end, error] = std::from_chars(&address[host.size()] + 1, address.data() + address.size(), port);
  return error == std::errc() && end == address.data() + address.size() && port != 0;
}

/// What the library's thread for a subscription uses. It may deliver once more after the link has gone.
struct Delivery {
  ~Delivery() { destroy_handled(); }

  /// Destroying a message wakes a thread of the library's, so that is done for many at once.
  void discard(natsMsg* message) {
    constexpr std::size_t max_messages = 64;
    constexpr int max_bytes = 256 << 10;
    handled.push_back(message);
    handled_bytes += natsMsg_GetDataLength(message);
    if (handled.size() >= max_messages || handled_bytes >= max_bytes) destroy_handled();
  }
  void destroy_handled() {
    std::ranges::for_each(handled, natsMsg_Destroy);
    handled.clear();
    handled_bytes = 0;
  }

  std::shared_ptr<NatsSubscription> subscription;
  std::vector<natsMsg*> handled;
  int handled_bytes = 0;
};

void deliver(natsConnection*, natsSubscription*, natsMsg* message, void* closure) {
  Delivery& delivery = *static_cast<Delivery*>(closure);
  NatsSubscription& subscription = *delivery.subscription;
  const char* const reply = natsMsg_GetReply(message);
  const NatsMessage view{natsMsg_GetSubject(message),
                         reply == nullptr ? "" : reply,
                         {natsMsg_GetData(message), static_cast<std::size_t>(natsMsg_GetDataLength(message))}};
  try {
    const std::lock_guard guard(subscription.mutex);
    if (subscription.handler) subscription.handler(view);
  } catch (const std::exception& error) {
    log::error("a NATS message on {} could not be handled: {}", view.subject, error.what());
  }
  delivery.discard(message);
}

}  // namespace

std::string_view address_of(std::string_view url) {
  if (const auto at = url.rfind('@'); at != std::string_view::npos) return url.substr(at + 1);
  const auto scheme = url.find("://");
  return scheme == std::string_view::npos ? url : url.substr(scheme + 3);
}

std::string without_secrets(std::string_view urls) {
  // A password may hold a comma, so all that comes before a later '@' is suspect unless it starts a URL.
  std::string shown;
  while (!urls.empty()) {
    const std::size_t next_scheme = urls.find("://", std::min(urls.find("://"), urls.size()) + 1);
    const std::size_t end = next_scheme == std::string_view::npos ? next_scheme : urls.rfind(',', next_scheme);
    const std::string_view url = urls.substr(0, end);
    const std::size_t scheme = url.find("://");
    if (scheme != std::string_view::npos && scheme < url.find('@')) shown += url.substr(0, scheme + 3);
    shown += address_of(url);
    if (end == std::string_view::npos) break;
    shown += ',';
    urls.remove_prefix(end + 1);
  }
  return shown;
}

std::vector<std::string> split_nats_urls(std::string_view urls) {
  std::vector<std::string> all;
  for (std::size_t start = 0; start <= urls.size();) {
    const std::size_t end = std::min(urls.find(',', start), urls.size());
    std::string url(urls.substr(start, end - start));
    url.erase(url.find_last_not_of(" /") + 1);
    url.erase(0, url.find_first_not_of(' '));
    url = bracket_ipv6(url);
    if (!well_formed(url)) {
      throw std::invalid_argument(fmt::format("'{}' is not a NATS URL; write it as nats://HOST:PORT or tls://HOST:PORT",
                                              without_secrets(urls)));
    }
    all.push_back(std::move(url));
    start = end + 1;
  }
  return all;
}

void check_nats_options(const NatsOptions& options) {
  for (const std::string& path :
       {options.credentials_file, options.tls_ca_file, options.tls_cert_file, options.tls_key_file}) {
    if (!path.empty() && access(path.c_str(), R_OK) != 0) {
      throw std::invalid_argument(fmt::format("cannot read {}: {}", path, std::strerror(errno)));
    }
  }
  if (options.tls_cert_file.empty() != options.tls_key_file.empty()) {
    throw std::invalid_argument("a NATS client certificate and its key must be given together");
  }
  if (options.user.empty() && !options.password.empty()) throw std::invalid_argument("a NATS password needs a user");
  if (!options.credentials_file.empty()) check_credentials_file(options.credentials_file);
  make_options(options);
  nats_ReleaseThreadMemory();
}

NatsLink::NatsLink(const NatsOptions& options, const std::string& url, const std::string& name) {
  const OptionsHandle handle = make_options(options);
  natsOptions_SetURL(handle.get(), escaped(url).c_str());  // it may hold a password
  natsOptions_SetName(handle.get(), escaped(name.substr(0, max_name_bytes)).c_str());
  natsStatus status = NATS_OK;
  for (const std::string& expected : certificate_names(options, url)) {
    if (wants_tls(options)) natsOptions_SetExpectedHostname(handle.get(), expected.c_str());
    status = natsConnection_Connect(&connection_, handle.get());
    if (status != NATS_SSL_ERROR) break;
  }
  if (status != NATS_OK) throw std::runtime_error(status == NATS_NO_SERVER ? "nothing answers there" : explain(status));
}

NatsLink::~NatsLink() {
  natsConnection_Close(connection_);
  for (natsSubscription* subscription : subscriptions_) natsSubscription_Destroy(subscription);
  natsConnection_Destroy(connection_);
}

bool NatsLink::alive() const { return !broken_ && natsConnection_Status(connection_) == NATS_CONN_STATUS_CONNECTED; }

void NatsLink::subscribe(const std::shared_ptr<NatsSubscription>& subscription) {
  auto* const delivery = new Delivery{subscription};
  natsSubscription* made = nullptr;
  if (natsConnection_Subscribe(&made, connection_, subscription->subject.c_str(), deliver, delivery) != NATS_OK) {
    delete delivery;
    broken_ = true;
    return;
  }
  subscriptions_.push_back(made);
  natsSubscription_SetPendingLimits(made, max_pending_messages, max_pending_bytes);
  natsSubscription_SetOnCompleteCB(made, [](void* closure) { delete static_cast<Delivery*>(closure); }, delivery);
}

bool NatsLink::publish(const std::string& subject, const std::string& data, const std::string& reply) {
  if (data.size() > max_payload()) return false;
  const auto size = static_cast<int>(data.size());
  const natsStatus status =
      reply.empty() ? natsConnection_Publish(connection_, subject.c_str(), data.data(), size)
                    : natsConnection_PublishRequest(connection_, subject.c_str(), reply.c_str(), data.data(), size);
  broken_ |= status != NATS_OK;
  return status == NATS_OK;
}

bool NatsLink::flush() { return natsConnection_FlushTimeout(connection_, flush_timeout_ms) == NATS_OK; }

std::size_t NatsLink::max_payload() const {
  return static_cast<std::size_t>(natsConnection_GetMaxPayload(connection_));
}

std::string NatsLink::refusal() const {
  const char* text = nullptr;
  const natsStatus status = natsConnection_GetLastError(connection_, &text);
  const bool refused = status == NATS_NOT_PERMITTED || status == NATS_CONNECTION_AUTH_FAILED || status == NATS_ERR;
  return refused && text != nullptr ? text : "";
}

std::vector<std::string> NatsLink::other_servers() const {
  char** urls = nullptr;
  int count = 0;
  std::vector<std::string> addresses;
  if (natsConnection_GetDiscoveredServers(connection_, &urls, &count) != NATS_OK) return addresses;
  for (int at = 0; at < count; ++at) {
    addresses.emplace_back(address_of(urls[at]));
    std::free(urls[at]);
  }
  std::free(static_cast<void*>(urls));
  return addresses;
}

}  // namespace kvatlas
