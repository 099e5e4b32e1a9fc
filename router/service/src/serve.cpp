#include "service/serve.hpp"

#include <fmt/core.h>
#include <malloc.h>

#include <thread>

#include "base/log.hpp"
#include "base/periodic_task.hpp"
#include "base/standard_error.hpp"
#include "base/stop_signal.hpp"
#include "kubernetes/pod_discovery.hpp"
#include "net/socket.hpp"
#include "reloader.hpp"
#include "workers/discovery.hpp"
#include "workers/worker_lists.hpp"

namespace kvatlas {
namespace {

constexpr std::chrono::milliseconds look_every{200};

/// Throws std::invalid_argument for the first that could not be added, after adding the others.
void replace_workers(Service& service, Registry::Origin origin, const std::vector<WorkerSpec>& specs) {
  const std::vector<std::string> errors = service.registry().replace_all(origin, specs);
  if (errors.empty()) return;
  throw std::invalid_argument(errors.front() +
                              (errors.size() > 1 ? fmt::format(" (and {} more)", errors.size() - 1) : ""));
}

/// Keeps the service's workers in step with the configuration file. It compares the text, which holds however the
/// file is replaced, also through a symbolic link as Kubernetes does it.
class WorkerFile {
 public:
  /// Throws std::invalid_argument if the file is bad from the start.
  WorkerFile(Service& service, std::string path, WorkerSpec defaults)
      : service_(service), path_(std::move(path)), defaults_(std::move(defaults)), seen_(read_config_text(path_)) {
    settings_ = settings_of(parse_config(seen_, path_));
    apply();
  }

  void look() {
    Problem problem{"bad_config", "", "The workers are as the last good file had them. Mend the file"};
    try {
      std::string text = read_config_text(path_);
      // A file that is being written would lose workers and their blocks, so a text must stand for two looks.
      if (text != seen_) {
        seen_ = std::move(text);
        return;
      }
      if (seen_ != applied_) {
        refuse_if_empty();
        apply();
        log::info("reloaded the workers of {}", path_);
      }
    } catch (const std::invalid_argument& error) {
      problem.cause = error.what();
    }
    service_.set_problem(std::move(problem));
  }

 private:
  using Settings = std::map<std::string, std::vector<std::string>>;

  static Settings settings_of(const ConfigFile& config) {
    Settings settings;
    for (const auto& [name, value] : config.settings) {
      if (!value.texts.empty()) settings[name] = value.texts;
    }
    return settings;
  }

  /// A full disk or a failed template leaves an empty file, and that must not remove every worker.
  void refuse_if_empty() const {
    const ConfigFile config = parse_config(seen_, path_);
    if (!config.settings.empty() || !config.tables.empty()) return;
    throw std::invalid_argument(fmt::format("{} is empty; to remove all its workers, write `workers = []`", path_));
  }

  void apply() {
    const ConfigFile config = parse_config(seen_, path_);
    for (const auto& [name, tables] : config.tables) {
      if (name != "workers") throw std::invalid_argument(fmt::format("{}: [[{}]] should be [[workers]]", path_, name));
    }
    const std::vector<WorkerSpec> specs = workers_from_config(config, path_, defaults_);
    applied_.reset();
    replace_workers(service_, Registry::Origin::file, specs);
    applied_ = seen_;
    const bool stale = settings_of(config) != settings_;
    service_.set_problem({"restart_needed", stale ? fmt::format("settings in {} have changed", path_) : "",
                          "Only [[workers]] are reloaded. Restart the service for the rest"});
  }

  Service& service_;
  const std::string path_;
  const WorkerSpec defaults_;
  std::string seen_;
  std::optional<std::string> applied_;
  Settings settings_;
};

/// A long prompt needs a few buffers of about a megabyte. By default the C library returns them to the system after
/// each request, and faulting them in again costs a fifth of the request's CPU time.
void keep_freed_memory() {
#if defined(__GLIBC__)
  mallopt(M_MMAP_THRESHOLD, 4 << 20);
  mallopt(M_TRIM_THRESHOLD, 16 << 20);
#endif
}

}  // namespace

int serve(ServeOptions options) {
  catch_stop_signals();
  catch_reload_signal();
  http::raise_file_limit();
  keep_freed_memory();
  settle(options);
  const WorkerSpec defaults{.key = {options.model, options.routing_group}, .engine = options.service.engine};
  const std::vector<WorkerSpec> from_flags = workers_from_flags(options.workers, defaults);

  Service service(options.service);
  replace_workers(service, Registry::Origin::flag, from_flags);
  std::optional<WorkerFile> file;
  if (!options.config_path.empty()) file.emplace(service, options.config_path, defaults);
  std::optional<PeriodicTask> discovery;
  if (!options.discovery.url.empty()) {
    // The first look comes before the service listens, so that a new replica is not ready without its workers.
    discover_in_dns(service, options.discovery, defaults);
    discovery.emplace("kvatlas-dns", options.discovery.interval,
                      [&] { discover_in_dns(service, options.discovery, defaults); });
  }
  std::optional<PodDiscovery> pods;
  if (options.discovery.finds_pods()) pods.emplace(service, options.discovery, defaults);
  service.listen();
  Reloader reloader(service, options.service);

  while (!wait_for_stop(look_every)) {
    reloader.look(Clock::now());
    if (file) file->look();
    standard_error::catch_up();
  }

  log::info("stopping");
  service.announce_stop();
  std::this_thread::sleep_for(options.stop_delay);
  if (!service.drain(options.drain_timeout))
    log::warn("requests were still in flight at --drain-timeout, and are cut off");
  return 0;
}

}  // namespace kvatlas
