#include "reloader.hpp"

#include "base/log.hpp"
#include "base/stop_signal.hpp"

namespace kvatlas {
namespace {

constexpr Duration reread_every = std::chrono::seconds(1);

void append_cause(std::string& causes, std::string_view cause) {
  if (causes.find(cause) == std::string::npos) causes.append(causes.empty() ? "" : "; ").append(cause);
}

void attempt(std::string& causes, const std::function<void()>& step) {
  try {
    step();
  } catch (const std::runtime_error& error) {
    append_cause(causes, error.what());
  }
}

}  // namespace

void Reloader::look(Time now) {
  if (take_reload_request()) {
    log_failure_.clear();
    attempt(log_failure_, [this] { service_.reopen_logs(); });
    if (log_failure_.empty()) log::info("reopened the logs");
  } else if (now - last_read_ < reread_every) {
    return;
  }
  last_read_ = now;
  std::string causes = reread_secrets();
  append_cause(causes, log_failure_);
  service_.set_problem({"reload_failed", std::move(causes),
                        "The old file or secret is still in use. Mend the file, and for a log send SIGHUP again"});
}

std::string Reloader::reread_secrets() const {
  std::string causes;
  for (const Secret* secret : {&options_.access.token, &options_.proxy.token, &options_.engines.api_key})
    attempt(causes, [&] { secret->reread(); });
  attempt(causes, [this] {
    if (options_.tls && options_.tls->reread()) log::info("new connections get the renewed TLS files");
  });
  return causes;
}

}  // namespace kvatlas
