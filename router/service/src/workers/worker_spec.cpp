#include "service/workers/worker_spec.hpp"

#include <fmt/core.h>

#include <stdexcept>

#include "base/address.hpp"

namespace kvatlas {

void validate(const WorkerSpec& spec) {
  constexpr std::size_t max_adapters = 4096;
  constexpr std::size_t max_text_bytes = 2048;
  validate(spec.key);
  validate(SourceInfo{.block_size = spec.engine.block_size, .url = spec.url});
  if (!spec.url.empty()) Url::parse(spec.url);
  if (spec.bootstrap_port == 0 || spec.bootstrap_port > UINT16_MAX) {
    throw std::invalid_argument("bootstrap_port must be from 1 to 65535");
  }

  const EngineAddress& events = spec.events;
  if (events.endpoint.empty() && (events.bind || !events.replay_endpoint.empty() || !events.topic.empty())) {
    throw std::invalid_argument("bind, topic and replay_endpoint need an endpoint");
  }
  if (events.endpoint.starts_with("http")) {
    throw std::invalid_argument(
        "endpoint is where ZMQ events come from (tcp://HOST:PORT); give the HTTP address as url");
  }
  const auto check_size = [](std::string_view name, std::size_t size, std::size_t most) {
    if (size > most)
      throw std::invalid_argument(fmt::format("{} has a length of {}; the limit is {}", name, size, most));
  };
  check_size("endpoint", events.endpoint.size(), max_text_bytes);
  check_size("replay_endpoint", events.replay_endpoint.size(), max_text_bytes);
  check_size("topic", events.topic.size(), max_text_bytes);
  if (!spec.adapters) return;
  check_size("adapters", spec.adapters->size(), max_adapters);
  for (const std::string& name : *spec.adapters) check_size("an adapter's name", name.size(), max_text_bytes);
}

std::string describe(const SourceKey& key) {
  return fmt::format("worker \"{}\"{} of model \"{}\"{}", key.worker,
                     key.dp_rank == 0 ? "" : fmt::format(" rank {}", key.dp_rank), key.model,
                     key.routing_group == "default" ? "" : fmt::format(" in group \"{}\"", key.routing_group));
}

}  // namespace kvatlas
