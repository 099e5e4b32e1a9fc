#include "tools/workload/generate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <queue>
#include <random>
#include <stdexcept>

namespace kvatlas {
namespace {

constexpr std::uint32_t max_context_tokens = 128 * 1024;

struct NamedShape {
  std::string_view name;
  /// For one worker.
  WorkloadShape shape;
};

constexpr NamedShape named_shapes[] = {
    {"chat", {.requests = 500, .requests_per_s = 1.2, .pause_s = 40, .first_turn_tokens = 6000}},
    {"agents",
     {.requests = 500,
      .requests_per_s = 1.8,
      .system_prompts = 12,
      .system_tokens = 6144,
      .turns = 4,
      .pause_s = 5,
      .first_turn_tokens = 3000,
      .later_turn_tokens = 1200,
      .output_tokens = 100}},
    {"documents",
     {.requests = 500,
      .requests_per_s = 0.8,
      .system_prompts = 600,
      .system_tokens = 16384,
      .turns = 1,
      .first_turn_tokens = 300}},
    {"hot-prefix",
     {.requests = 500,
      .requests_per_s = 4,
      .system_prompts = 1,
      .system_tokens = 8192,
      .turns = 1,
      .first_turn_tokens = 500}},
    {"no-reuse", {.requests = 400, .requests_per_s = 0.8, .system_tokens = 0, .turns = 1, .first_turn_tokens = 6000}},
    {"long-outputs",
     {.requests = 200, .requests_per_s = 0.6, .turns = 3, .first_turn_tokens = 1500, .output_tokens = 2000}},
    {"bursts",
     {.requests = 400,
      .requests_per_s = 1.2,
      .burst = 24,
      .document_tokens = 4096,
      .turns = 2,
      .first_turn_tokens = 3000}},
};

/// The standard library's distributions differ between its versions, so these are spelt out.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  /// Above 0 and below 1.
  double uniform() { return (static_cast<double>(engine_() >> 12) + 0.5) * 0x1p-52; }
  double exponential(double mean) { return -mean * std::log(uniform()); }

  /// Log-normal, as prompt and reply lengths roughly are.
  std::uint32_t length(double mean) {
    constexpr double sigma = 0.8;
    const double radius = std::sqrt(exponential(2));
    const double normal = radius * std::cos(2 * std::numbers::pi * uniform());
    const double length = mean * std::exp(sigma * normal - sigma * sigma / 2);
    return static_cast<std::uint32_t>(std::clamp(length, 1.0, max_context_tokens / 2.0));
  }

 private:
  std::mt19937_64 engine_;
};

class Generator {
 public:
  explicit Generator(const WorkloadShape& shape) : shape_(shape), dice_(shape.seed) {
    double weight = 0;
    for (std::uint32_t rank = 1; rank <= std::max(shape.system_prompts, 1U); ++rank) {
      system_prompts_.push_back(extended({}, shape.system_tokens));
      cumulative_weights_.push_back(weight += 1.0 / rank);
    }
  }

  Trace run() {
    // Conversations begin until enough requests lie before the latest of them.
    for (double time_s = 0; trace_.size() - later_ms_.size() < shape_.requests;) {
      time_s += dice_.exponential(shape_.burst * shape_.turns / shape_.requests_per_s);
      Ids shared = system_prompt();
      shared = extended(shared, shared.size() * shape_.id_tokens + shape_.document_tokens);
      for (std::uint32_t member = 0; member < shape_.burst; ++member) {
        converse(shape_.document_tokens ? shared : system_prompt(), time_s);
      }
      while (!later_ms_.empty() && later_ms_.top() <= time_s * 1000) later_ms_.pop();
    }
    put_in_order(trace_);
    trace_.resize(shape_.requests);
    return std::move(trace_);
  }

 private:
  using Ids = std::vector<std::uint64_t>;

  Ids extended(Ids ids, std::size_t tokens) {
    while (ids.size() * shape_.id_tokens < tokens) ids.push_back(next_id_++);
    return ids;
  }

  const Ids& system_prompt() {
    const auto found = std::ranges::lower_bound(cumulative_weights_, dice_.uniform() * cumulative_weights_.back());
    return system_prompts_[found - cumulative_weights_.begin()];
  }

  void converse(Ids ids, double time_s) {
    auto length = static_cast<std::uint32_t>(ids.size() * shape_.id_tokens) + dice_.length(shape_.first_turn_tokens);
    const std::uint64_t session = next_session_++;
    std::optional<double> delay_ms;
    do {
      ids = extended(std::move(ids), length);
      const std::uint32_t output = dice_.length(shape_.output_tokens);
      trace_.push_back({time_s * 1000, length, output, ids, session, delay_ms, false, shape_.id_tokens});
      later_ms_.push(time_s * 1000);
      // As in a recorded trace, a partial block has an id of its own.
      ids.resize(length / shape_.id_tokens);
      length += output + dice_.length(shape_.later_turn_tokens);
      constexpr double reading_s_per_token = 0.02;
      const double pause_s = dice_.exponential(shape_.pause_s);
      time_s += output * reading_s_per_token + pause_s;
      delay_ms = 1000 * pause_s;
    } while (length <= max_context_tokens && dice_.uniform() > 1 / shape_.turns);
  }

  const WorkloadShape& shape_;
  Dice dice_;
  std::uint64_t next_id_ = 0;
  std::uint64_t next_session_ = 0;
  std::vector<Ids> system_prompts_;
  std::vector<double> cumulative_weights_;
  Trace trace_;
  /// The times of the requests that come after the latest conversation's start.
  std::priority_queue<double, std::vector<double>, std::greater<>> later_ms_;
};

}  // namespace

Trace generate_trace(const WorkloadShape& shape) {
  if (shape.burst == 0 || !(shape.turns >= 1) || !(shape.requests_per_s > 0)) {
    throw std::invalid_argument("a workload needs a burst and turns of at least 1, and a rate above 0");
  }
  return Generator(shape).run();
}

WorkloadShape named_workload(std::string_view name, std::size_t workers) {
  const auto* found = std::ranges::find(named_shapes, name, &NamedShape::name);
  if (found == std::end(named_shapes)) {
    throw std::invalid_argument(
        fmt::format("there is no workload \"{}\"; choose from {}", name, fmt::join(workload_names(), ", ")));
  }
  WorkloadShape shape = found->shape;
  shape.requests *= workers;
  shape.requests_per_s *= static_cast<double>(workers);
  return shape;
}

std::vector<std::string> workload_names() {
  std::vector<std::string> names;
  for (const NamedShape& named : named_shapes) names.emplace_back(named.name);
  return names;
}

}  // namespace kvatlas
