#include "watch.hpp"

#include <fmt/core.h>

#include "base/environment.hpp"
#include "base/random.hpp"

namespace kvatlas::kubernetes {
namespace {

using namespace std::chrono_literals;

constexpr int objects_in_a_page = 500;
constexpr Duration page_timeout = 30s;
/// The server ends each watch after this long. One that outlasts it has a server that hangs.
constexpr std::chrono::seconds watch_length = 60s;
constexpr Duration watch_grace = 15s;
/// etcd stores no object of more than 1.5 MiB.
constexpr std::size_t max_event_bytes = std::size_t{16} << 20;
constexpr Duration first_pause = 100ms;
constexpr Duration longest_pause = 4s;

/// The server has forgotten the changes since the version that was asked for.
struct Expired : std::runtime_error {
  using runtime_error::runtime_error;
};

/// `status` is the server's Status object, if it sent one.
[[noreturn]] void throw_refusal(int code, const Json& status) {
  const std::string message = status.is_object() ? status.value("message", "") : "";
  const std::string text = fmt::format("status {}{}{:.512}", code, message.empty() ? "" : ": ", message);
  if (code == 410) throw Expired(text);
  throw std::runtime_error(text);
}

}  // namespace

Account Account::from_folder(const std::string& folder) try {
  const std::string host = environment_or("KUBERNETES_SERVICE_HOST");
  if (host.empty()) throw std::runtime_error("KUBERNETES_SERVICE_HOST is not set, as it is in every pod");
  Account account{Url::parse(fmt::format("https://{}:{}", host, environment_or("KUBERNETES_SERVICE_PORT", "443"))),
                  folder + "/token"};
  account.client.tls.ca_file = folder + "/ca.crt";
  read_secret_file(account.token_file);
  account.name_space = read_secret_file(folder + "/namespace");
  return account;
} catch (const std::runtime_error& error) {
  throw std::invalid_argument(fmt::format("finding pods needs a Kubernetes service account: {}", error.what()));
}

http::Task<> Watch::run(std::stop_token stop) {
  http::Event never(loop_);
  for (Duration pause = first_pause; !stop.stop_requested(); pause = std::min(2 * pause, longest_pause)) {
    const Time started = Clock::now();
    try {
      if (version_.empty()) co_await list(stop);
      co_await follow(stop);
    } catch (const Expired&) {
      version_.clear();
    } catch (const std::exception& error) {
      version_.clear();
      if (!stop.stop_requested()) observer_.on_failure(error.what());
    }
    if (Clock::now() - started > longest_pause) pause = first_pause;
    // The random part keeps the replicas from returning to a restarted server all at once.
    co_await never.wait(stop, pause / 2 + pause * static_cast<int>(random_word() % 50) / 100);
  }
}

std::string Watch::authorization() const { return "Bearer " + read_secret_file(account_.token_file); }

http::Task<> Watch::list(std::stop_token stop) {
  observer_.on_list();
  std::string next_page;
  do {
    const std::string target =
        fmt::format("{}&limit={}&continue={}", collection_, objects_in_a_page, http::percent_encode(next_page));
    const std::string bearer = authorization();
    const http::ClientRequest request{"GET", target, {{"authorization", bearer}}};
    const http::Reply reply = co_await client_.fetch(account_.server, request, page_timeout, stop);
    if (reply.status == 0 || stop.stop_requested()) throw std::runtime_error(reply.failure);
    if (reply.status != 200) throw_refusal(reply.status, Json::parse(reply.body, nullptr, false));

    const Json page = Json::parse(reply.body);
    for (const Json& object : page.at("items")) observer_.on_object(object, false);
    version_ = page.at("metadata").at("resourceVersion");
    next_page = page.at("metadata").value("continue", "");
  } while (!next_page.empty());
  observer_.on_current();
}

http::Task<> Watch::follow(std::stop_token stop) {
  const std::string target = fmt::format("{}&watch=true&allowWatchBookmarks=true&timeoutSeconds={}&resourceVersion={}",
                                         collection_, watch_length.count(), http::percent_encode(version_));
  const std::string bearer = authorization();
  const http::ClientRequest request{"GET", target, {{"authorization", bearer}}};
  http::Call call(client_, stop);
  http::Timer limit(loop_);
  limit.start(watch_length + watch_grace, [&] { call.abort("it has stopped answering"); });
  co_await call.send(account_.server, request);

  const int status = call.head().status;
  std::string unread;
  co_await call.read([&](std::string_view piece) {
    if (unread.append(piece).size() > max_event_bytes) throw std::runtime_error("an event is larger than 16 MiB");
    if (status != 200 || stop.stop_requested() || piece.find('\n') == std::string_view::npos) return true;
    for (std::size_t end = 0; (end = unread.find('\n')) != std::string::npos; unread.erase(0, end + 1))
      take_event(Json::parse(std::string_view(unread).substr(0, end)));
    observer_.on_current();
    return true;
  });
  if (status != 200) throw_refusal(status, Json::parse(unread, nullptr, false));
}

void Watch::take_event(const Json& event) {
  const Json& type = event.at("type");
  const Json& object = event.at("object");
  if (type == "ERROR") throw_refusal(object.value("code", 0), object);
  version_ = object.at("metadata").at("resourceVersion");
  if (type != "BOOKMARK") observer_.on_object(object, type == "DELETED");
}

}  // namespace kvatlas::kubernetes
