#include "replica_link.hpp"

#include <fmt/core.h>

#include "base/decode_error.hpp"
#include "events/wire.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

/// A change goes out at the next look, and an unchanged state is repeated well within the selector's replica_ttl.
constexpr Duration look_every = 25ms;
constexpr Duration repeat_every = 1s;
constexpr Duration count_replica_for = 3s;
constexpr std::size_t max_counted_replicas = 1024;
constexpr std::size_t max_queue_bytes = 4 << 20;

/// The most that an entry takes as JSON, where a byte of text may become six.
std::size_t largest_size(const SourceKey& key) {
  return 6 * (key.model.size() + key.routing_group.size() + key.worker.size()) + 256;
}

}  // namespace

ReplicaLink::ReplicaLink(Fleet& fleet, Selector& selector, const NatsOptions& nats, std::string name)
    : fleet_(fleet),
      selector_(selector),
      name_(std::move(name)),
      subject_(fmt::format("kvatlas.{}.replicas", wire::subject_token(nats.name_space))),
      connection_(nats, "kvatlas replica " + name_, max_queue_bytes) {
  connection_.subscribe(subject_, [this](const NatsMessage& message) { receive(message.data); });
  reporter_.emplace("kvatlas-replica", look_every, [this] { report_when_due(); });
}

ReplicaLink::~ReplicaLink() {
  reporter_.reset();
  send({});
  if (connection_.connected()) connection_.flush(500ms);
}

std::vector<ReplicaReport::Entry> ReplicaLink::gather() const {
  std::map<SourceId, Load> loads;
  for (const SourceLoad& each : selector_.own_loads()) loads.emplace(each.source, each.load);
  std::vector<ReplicaReport::Entry> entries;
  const auto view = fleet_.view();
  for (const FleetSource* source : view->sources) {
    const auto load = loads.find(source->id());
    if (load == loads.end() && source->drain.stamp == 0) continue;
    entries.push_back({source->key(), load == loads.end() ? Load{} : load->second, source->drain});
  }
  return entries;
}

void ReplicaLink::report_when_due() {
  std::vector<ReplicaReport::Entry> entries = gather();
  const Time now = Clock::now();
  if (newcomer_.exchange(false) || entries != sent_ || now - sent_at_ >= repeat_every) {
    send(entries);
    sent_ = std::move(entries);
    sent_at_ = now;
  }
}

void ReplicaLink::send(const std::vector<ReplicaReport::Entry>& entries) {
  const std::size_t room = connection_.max_payload();
  const std::uint32_t earlier_parts = sent_parts_;
  ReplicaReport report{name_};
  std::size_t bytes = 0;
  const auto send_part = [&] {
    connection_.publish(subject_, encode(report));
    report = {name_, report.part + 1};
    bytes = 0;
  };
  for (const ReplicaReport::Entry& entry : entries) {
    if (!report.entries.empty() && bytes + largest_size(entry.key) > room) send_part();
    report.entries.push_back(entry);
    bytes += largest_size(entry.key);
  }
  send_part();
  sent_parts_ = report.part;
  while (report.part < earlier_parts) send_part();
}

void ReplicaLink::receive(std::string_view bytes) {
  ReplicaReport report;
  try {
    report = decode_replica_report(bytes);
  } catch (const DecodeError& error) {
    const std::lock_guard lock(mutex_);
    ++status_.undecodable;
    status_.last_error = error.what();
    return;
  }
  if (report.replica == name_) return;

  std::vector<SourceLoad> loads;
  for (const ReplicaReport::Entry& entry : report.entries) {
    if (entry.drain.stamp != 0) fleet_.mark(entry.key, entry.drain);
    if (const auto source = fleet_.catalog().find(entry.key)) loads.push_back({source->id(), entry.load});
  }
  const Time now = Clock::now();
  selector_.set_replica_loads(fmt::format("{}/{}", report.replica, report.part), loads, now);

  const std::lock_guard lock(mutex_);
  std::erase_if(heard_, [&](const auto& entry) { return now - entry.second > count_replica_for; });
  if (heard_.size() < max_counted_replicas) {
    if (heard_.insert_or_assign(report.replica, now).second) newcomer_ = true;
  }
}

ReplicaLink::Status ReplicaLink::status() const {
  const Time now = Clock::now();
  const std::lock_guard lock(mutex_);
  Status status = status_;
  for (const auto& [name, heard] : heard_) status.other_replicas += now - heard <= count_replica_for ? 1 : 0;
  return status;
}

}  // namespace kvatlas
