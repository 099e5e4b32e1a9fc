#include "pod_discovery.hpp"

#include <fmt/core.h>

#include "objects.hpp"
#include "watch.hpp"
#include "workers/discovery.hpp"

namespace kvatlas {
namespace {

using namespace kubernetes;

/// As many as a Kubernetes cluster supports.
constexpr std::size_t max_pods = 150'000;

/// A copy of a collection, which reports each change.
template <typename Object>
class Mirror final : public Watch::Observer {
 public:
  using Read = std::function<Object(const Json&)>;
  Mirror(Read read, std::function<void()> on_change) : read_(std::move(read)), on_change_(std::move(on_change)) {}

  void on_list() override { listed_.emplace(); }

  void on_object(const Json& object, bool is_deleted) override {
    auto& known = listed_ ? *listed_ : objects;
    const std::string name = object.at("metadata").at("name");
    if (is_deleted) {
      has_changed_ |= known.erase(name) > 0;
      return;
    }
    if (known.size() >= max_pods) throw std::runtime_error(fmt::format("more than {} objects match", max_pods));
    Object read = read_(object);
    has_changed_ |= std::exchange(known[name], read) != read;
  }

  void on_current() override {
    if (listed_) {
      objects = *std::exchange(listed_, std::nullopt);
      is_listed = has_changed_ = true;
      failure.clear();
    }
    if (std::exchange(has_changed_, false)) on_change_();
  }

  void on_failure(const std::string& cause) override {
    if (std::exchange(failure, cause) != cause) on_change_();
  }

  /// By name.
  std::map<std::string, Object> objects;
  bool is_listed = false;
  /// Why it is out of date; empty if it is not.
  std::string failure;

 private:
  const Read read_;
  const std::function<void()> on_change_;
  /// The list that is arriving.
  std::optional<std::map<std::string, Object>> listed_;
  bool has_changed_ = false;
};

}  // namespace

class PodDiscovery::Impl {
 public:
  Impl(Service& service, const DiscoveryOptions& options, const WorkerSpec& defaults)
      : service_(service), options_(options), defaults_(defaults), account_(Account::from_folder(options.account)) {
    if (!options.name_space.empty()) account_.name_space = options.name_space;
    client_.emplace(loop_, account_.client);
    service_.set_awaits_pods(true);
    loop_.call([this] { options_.pool.empty() ? select(PodGroup{options_.selector, options_.ports}) : watch_pool(); });
  }

  ~Impl() {
    loop_.call([this] {
      stop_pool_.request_stop();
      stop_pods_.request_stop();
    });
    loop_.call(tasks_.join());
    loop_.call([this] { client_.reset(); });
  }

 private:
  template <typename Object>
  http::Task<> watch(std::string collection, std::shared_ptr<Mirror<Object>> mirror, std::stop_token stop) {
    Watch running(loop_, *client_, account_, std::move(collection), *mirror);
    co_await running.run(stop);
  }

  // With the name in the selector, a role that allows only this one pool will do.
  void watch_pool() {
    pools_ = std::make_shared<Mirror<PodGroup>>(PodGroup::read_pool, [this] {
      select(pools_->objects.empty() ? std::nullopt : std::optional(pools_->objects.begin()->second));
    });
    tasks_.spawn(watch(
        fmt::format("/apis/inference.networking.k8s.io/v1/namespaces/{}/inferencepools?fieldSelector={}",
                    http::percent_encode(account_.name_space), http::percent_encode("metadata.name=" + options_.pool)),
        pools_, stop_pool_.get_token()));
  }

  /// The present workers stay until the pods of a new selector have been listed.
  void select(std::optional<PodGroup> group) {
    const bool is_new = group && (!group_ || group_->selector != group->selector);
    group_ = std::move(group);
    if (is_new || !group_) {
      std::exchange(stop_pods_, {}).request_stop();
      pods_.reset();
    }
    if (is_new) {
      pods_ = std::make_shared<Mirror<Pod>>([this](const Json& pod) { return Pod::read(pod, options_.family); },
                                            [this] { update_service(); });
      tasks_.spawn(watch(fmt::format("/api/v1/namespaces/{}/pods?labelSelector={}",
                                     http::percent_encode(account_.name_space), http::percent_encode(group_->selector)),
                         pods_, stop_pods_.get_token()));
    }
    update_service();
  }

  void update_service() {
    if (pods_ ? pods_->is_listed : pools_->is_listed) {
      register_discovered(service_, Registry::Origin::pods, workers());
      service_.set_awaits_pods(false);
    }
    service_.set_problem(problem());
  }

  std::vector<WorkerSpec> workers() {
    std::vector<WorkerSpec> specs;
    const std::set<std::string> joined_before = std::exchange(joined_, {});
    if (!pods_) return specs;
    for (const auto& [name, pod] : pods_->objects) {
      if (pod.address.empty() || (pod.readiness != Readiness::ready && !joined_before.contains(pod.uid))) continue;
      joined_.insert(pod.uid);
      WorkerSpec worker = defaults_;
      worker.pod_uid = pod.uid;
      worker.readiness = pod.readiness;
      worker.role = pod.role;
      for (std::uint32_t place = 0; const std::uint16_t port : group_->ports) {
        worker.key.worker = group_->ports.size() == 1 ? name : fmt::format("{}:{}", name, port);
        worker.url = "http://" + HostPort{pod.address, port}.text();
        add_discovered_ranks(specs, worker, pod.address, options_, options_.ranks * place++);
      }
    }
    return specs;
  }

  Problem problem() const {
    const std::string& space = account_.name_space;
    const auto unwatched = [&](const char* kind, const std::string& cause) {
      return Problem{
          "discovery_failed",
          fmt::format("cannot watch the {} of namespace {} at {}: {}", kind, space, account_.server.origin, cause),
          "The known workers stay. Check the API server, and that the service account may list and watch them"};
    };
    if (pools_ && !pools_->failure.empty()) return unwatched("InferencePools", pools_->failure);
    if (!pods_) {
      return {"discovery_failed", fmt::format("namespace {} has no InferencePool named {}", space, options_.pool),
              "Create it, or check --discover-pool"};
    }
    if (!pods_->failure.empty()) return unwatched("pods", pods_->failure);
    if (!pods_->is_listed || !joined_.empty()) return {"discovery_failed"};
    return {"discovery_failed",
            fmt::format("{} pods of namespace {} match {}, and none is ready at an {} address", pods_->objects.size(),
                        space, group_->selector, options_.family.empty() ? "IP" : options_.family),
            "Wait for them to start, or check the selector"};
  }

  Service& service_;
  const DiscoveryOptions options_;
  const WorkerSpec defaults_;
  Account account_;

  http::LoopGroup thread_{1};
  http::EventLoop& loop_ = thread_[0];
  // These live on the loop.
  std::optional<http::Client> client_;
  http::TaskGroup tasks_{loop_};
  /// Null without --discover-pool.
  std::shared_ptr<Mirror<PodGroup>> pools_;
  std::stop_source stop_pool_;
  /// Both are empty while there is no such pool.
  std::optional<PodGroup> group_;
  std::shared_ptr<Mirror<Pod>> pods_;
  std::stop_source stop_pods_;
  /// The uids of the pods that are workers.
  std::set<std::string> joined_;
};

PodDiscovery::PodDiscovery(Service& service, const DiscoveryOptions& options, const WorkerSpec& defaults)
    : impl_(std::make_unique<Impl>(service, options, defaults)) {}

PodDiscovery::~PodDiscovery() = default;

}  // namespace kvatlas
