#include "routing/select/decision.hpp"

#include <algorithm>
#include <stdexcept>

namespace kvatlas {
namespace {

constexpr std::array<std::string_view, 5> policies = {"default", "round-robin", "least-loaded", "dynamo", "lmetric"};
constexpr std::array<std::string_view, miss_cause_count> causes = {"never_seen", "evicted", "passed_over",
                                                                   "tokens_unavailable", "out_of_sync"};

double share(std::uint64_t part, std::uint64_t whole) {
  return whole ? static_cast<double>(part) / static_cast<double>(whole) : 0;
}

}  // namespace

std::string_view to_string(PolicyKind policy) { return policies.at(static_cast<std::size_t>(policy)); }
std::string_view to_string(MissCause cause) { return causes.at(static_cast<std::size_t>(cause)); }

PolicyKind parse_policy(std::string_view name) {
  const auto found = std::ranges::find(policies, name);
  if (found != policies.end()) return static_cast<PolicyKind>(found - policies.begin());
  std::string message = "there is no policy \"" + std::string(name) + "\"; choose from";
  for (const std::string_view known : policies) message.append(known == policies[0] ? " " : ", ").append(known);
  throw std::invalid_argument(message);
}

std::vector<std::string> policy_names() { return {policies.begin(), policies.end()}; }

Traffic& Traffic::operator+=(const Traffic& other) {
  requests += other.requests;
  text_requests += other.text_requests;
  prompt_tokens += other.prompt_tokens;
  cached_tokens += other.cached_tokens;
  unreported_cached_tokens += other.unreported_cached_tokens;
  for (std::size_t cause = 0; cause < miss_cause_count; ++cause) missed_tokens[cause] += other.missed_tokens[cause];
  compared_requests += other.compared_requests;
  exact_predictions += other.exact_predictions;
  overpredicted_tokens += other.overpredicted_tokens;
  underpredicted_tokens += other.underpredicted_tokens;
  return *this;
}

double Traffic::hit_rate() const { return share(cached_tokens, prompt_tokens); }
double Traffic::accuracy() const { return share(exact_predictions, compared_requests); }

}  // namespace kvatlas
