#include "worker_lists.hpp"

#include <fmt/core.h>

#include <charconv>

namespace kvatlas {
namespace {

std::optional<std::uint32_t> parse_number(std::string_view text) {
  std::uint32_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

/// Runs `read`, and adds its worker to the list. Errors begin with `origin`.
void add_worker(std::map<SourceKey, WorkerSpec>& specs, const std::string& origin,
                const std::function<WorkerSpec()>& read) {
  try {
    const WorkerSpec spec = read();
    validate(spec);
    if (!specs.emplace(spec.key, spec).second) throw std::invalid_argument(describe(spec.key) + " is named twice");
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(fmt::format("{}: {}", origin, error.what()));
  }
}

std::vector<WorkerSpec> as_list(const std::map<SourceKey, WorkerSpec>& specs) {
  std::vector<WorkerSpec> list;
  for (const auto& [key, spec] : specs) list.push_back(spec);
  return list;
}

WorkerSpec read_flag(std::string_view item, WorkerSpec spec) {
  const std::size_t equals = item.find('=');
  if (equals == std::string_view::npos || equals + 1 == item.size()) {
    throw std::invalid_argument("expected something like 1=http://host:8000+tcp://host:5557");
  }
  std::string_view id = item.substr(0, equals);
  if (const std::size_t colon = id.rfind(':'); colon != std::string_view::npos) {
    const auto rank = parse_number(id.substr(colon + 1));
    if (!rank) throw std::invalid_argument("the rank after the colon is not a number");
    spec.key.dp_rank = *rank;
    id = id.substr(0, colon);
  }
  spec.key.worker = id;
  spec.integer_id = is_canonical_integer(id);
  for (std::size_t start = equals + 1; start < item.size();) {
    const std::string_view address = item.substr(start, item.find('+', start) - start);
    start += address.size() + 1;
    if (std::ranges::count(role_names, address) > 0) {
      spec.role = parse_role(address);
      continue;
    }
    EngineAddress& events = spec.events;
    std::string& place = address.starts_with("http") ? spec.url
                         : events.endpoint.empty()   ? events.endpoint
                                                     : events.replay_endpoint;
    if (!place.empty()) throw std::invalid_argument("a worker has at most one URL and two ZMQ endpoints");
    place = address;
  }
  return spec;
}

void set_field(WorkerSpec& spec, const std::string& name, const ConfigValue& value) {
  if (name == "adapters") {
    spec.adapters = value.texts;
    return;
  }
  if (value.texts.size() != 1) throw std::invalid_argument(name + " takes one value");
  const std::string& text = value.texts.front();
  const auto number = [&] {
    if (const auto parsed = parse_number(text)) return *parsed;
    throw std::invalid_argument(fmt::format("{} must be a whole number, not \"{}\"", name, text));
  };
  const auto truth = [&] {
    if (text != "true" && text != "false") throw std::invalid_argument(name + " must be true or false");
    return text == "true";
  };
  const std::map<std::string_view, std::function<void()>> setters{
      {"instance_id",
       [&] {
         spec.key.worker = text;
         spec.integer_id = value.is_integer;
       }},
      {"model_name", [&] { spec.key.model = text; }},
      {"routing_group", [&] { spec.key.routing_group = text; }},
      {"dp_rank", [&] { spec.key.dp_rank = number(); }},
      {"url", [&] { spec.url = text; }},
      {"role", [&] { spec.role = parse_role(text); }},
      {"bootstrap_port", [&] { spec.bootstrap_port = number(); }},
      {"endpoint", [&] { spec.events.endpoint = text; }},
      {"bind", [&] { spec.events.bind = truth(); }},
      {"topic", [&] { spec.events.topic = text; }},
      {"replay_endpoint", [&] { spec.events.replay_endpoint = text; }},
      {"engine", [&] { spec.engine.kind = parse_engine_kind(text); }},
      {"block_size", [&] { spec.engine.block_size = number(); }},
      {"count_copies", [&] { spec.engine.count_copies = truth(); }}};
  const auto setter = setters.find(name);
  if (setter == setters.end()) {
    std::string known = "adapters";
    for (const auto& [field, set] : setters) known.append(", ").append(field);
    throw std::invalid_argument(fmt::format("a worker has no field {}; it has {}", name, known));
  }
  setter->second();
}

}  // namespace

std::vector<WorkerSpec> workers_from_flags(const std::vector<std::string>& items, const WorkerSpec& defaults) {
  std::map<SourceKey, WorkerSpec> specs;
  for (const std::string& item : items)
    add_worker(specs, "--workers " + item, [&] { return read_flag(item, defaults); });
  return as_list(specs);
}

std::vector<WorkerSpec> workers_from_config(const ConfigFile& config, const std::string& path,
                                            const WorkerSpec& defaults) {
  std::map<SourceKey, WorkerSpec> specs;
  const auto tables = config.tables.find("workers");
  if (tables == config.tables.end()) return {};
  for (const ConfigTable& table : tables->second) {
    add_worker(specs, fmt::format("{}: [[workers]] number {}", path, specs.size() + 1), [&] {
      WorkerSpec spec = defaults;
      for (const auto& [name, value] : table) set_field(spec, name, value);
      if (spec.key.worker.empty()) throw std::invalid_argument("instance_id is missing");
      if (spec.key.model.empty()) throw std::invalid_argument("model_name is missing, and there is no --model");
      return spec;
    });
  }
  return as_list(specs);
}

}  // namespace kvatlas
