#include "sessions.hpp"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "events/block_hashing.hpp"
#include "routing/select/block_ids.hpp"

namespace kvatlas {
namespace {

/// Recorded times are rounded to milliseconds.
constexpr double rounding_ms = 2;
/// A chat template may end a prompt with a few tokens that the next turn does not repeat.
constexpr std::uint32_t unrepeated_tokens = 8;

/// A turn without a timestamp takes that of the line before it in its session, so that sorting keeps them in order.
/// A first turn without one starts with the trace.
void sort_by_time(std::vector<TraceLine>& lines, TraceFile& file) {
  std::optional<double> start_ms;
  for (const TraceLine& line : lines) {
    const double time_ms = line.request.timestamp_ms;
    if (line.has_timestamp) start_ms = std::min(start_ms.value_or(time_ms), time_ms);
  }
  std::unordered_map<std::uint64_t, double> latest_ms;
  bool lacks_a_start = false;
  for (TraceLine& line : lines) {
    double& time_ms = line.request.timestamp_ms;
    if (!line.has_timestamp) time_ms = start_ms.value_or(0);
    if (!line.session) continue;
    const auto [latest, is_first] = latest_ms.try_emplace(*line.session, time_ms);
    latest->second = time_ms = line.has_timestamp ? time_ms : latest->second;
    lacks_a_start |= is_first && !line.has_timestamp;
  }
  if (start_ms && lacks_a_start) {
    file.assumptions.emplace_back("Sessions whose first turn has no timestamp are taken to start with the trace.");
  }
  std::ranges::stable_sort(lines, {}, [](const TraceLine& line) { return line.request.timestamp_ms; });
}

bool had_ended(const TraceLine& earlier, const TraceLine& later) {
  return earlier.duration_ms &&
         earlier.request.timestamp_ms + *earlier.duration_ms <= later.request.timestamp_ms + rounding_ms;
}

/// The ids of a recorded prompt's prefixes of up to `tokens`, shortest first.
std::vector<std::uint64_t> prefix_ids(const TraceRequest& request, std::size_t tokens) {
  std::vector<std::uint64_t> ids;
  std::size_t covered = 0;
  for_each_block_id(tokens, request.block_size, [&](std::size_t end) {
    if (ids.size() == request.block_ids.size()) return;
    // A block id has only 32 bits, which tell prefixes apart only among those of one length.
    ids.push_back(request.block_ids[ids.size()] ^ end << 32);
    covered = end;
  });
  for (std::size_t id = covered / request.id_tokens; id < tokens / request.id_tokens; ++id) {
    ids.push_back(request.hash_ids[id]);
  }
  return ids;
}

/// The turns that nothing has followed yet, each under the key by which its successor will look for it.
class OpenTurns {
 public:
  /// Returns the turn that `line` follows, or null, and then keeps `line` itself.
  TraceLine* exchange(TraceLine& line) {
    if (line.session) return std::exchange(by_session_[*line.session], &line);
    if (line.dialect == Dialect::bailian) return exchange_by_chat(line);
    return line.dialect == Dialect::kvatlas ? exchange_by_prefix(line) : nullptr;
  }

 private:
  using Turns = std::unordered_map<std::uint64_t, TraceLine*>;

  /// A second answer to the same turn, as when a user asks again, starts a session of its own.
  TraceLine* exchange_by_chat(TraceLine& line) {
    const auto parent = line.parent_chat_id ? by_chat_.extract(*line.parent_chat_id) : Turns::node_type();
    by_chat_[line.chat_id.value_or(0)] = &line;
    return parent ? parent.mapped() : nullptr;
  }

  TraceLine* exchange_by_prefix(TraceLine& line) {
    const std::uint32_t length = line.request.input_length;
    const std::vector<std::uint64_t> ids = prefix_ids(line.request, length);
    TraceLine* earlier = nullptr;
    for (auto id = ids.rbegin(); id != ids.rend() && earlier == nullptr; ++id) {
      const auto found = by_prefix_.find(*id);
      if (found != by_prefix_.end() && found->second->request.input_length < length &&
          had_ended(*found->second, line)) {
        earlier = by_prefix_.extract(found).mapped();
      }
    }
    const std::vector<std::uint64_t> kept = prefix_ids(line.request, length - std::min(length, unrepeated_tokens));
    if (!kept.empty()) by_prefix_[kept.back()] = &line;
    return earlier;
  }

  Turns by_session_;
  Turns by_chat_;
  Turns by_prefix_;
};

void follow(const TraceLine& earlier, TraceLine& line, TraceFile& file) {
  TraceRequest& request = line.request;
  request.session = earlier.request.session;
  request.awaits_reply = request.delay_ms || !line.has_timestamp || had_ended(earlier, line);
  if (request.delay_ms) return;
  const double gap_ms = request.timestamp_ms - earlier.request.timestamp_ms;
  request.delay_ms = std::max(gap_ms - earlier.duration_ms.value_or(0), 0.0);
  file.delays_include_replies |= line.has_timestamp && !earlier.duration_ms;
}

/// AIPerf sends a turn's input after all the earlier turns and their replies.
void prepend_history(TraceRequest& earlier, TraceRequest& request) {
  request.input_length =
      std::min(request.input_length + earlier.input_length + earlier.output_length, max_trace_tokens);
  earlier.repeated_output = std::min(earlier.output_length, request.input_length - earlier.input_length);
  request.hash_ids.assign((request.input_length + request.id_tokens - 1) / request.id_tokens, earlier.hash_ids.front());
}

/// A hit that reached past the end of the earlier prompt shows that this prompt repeats the earlier reply.
void find_repeated_output(TraceRequest& earlier, const TraceLine& line) {
  const std::uint32_t hit = std::min(line.cached_tokens, line.request.input_length);
  if (hit > earlier.input_length && hit <= earlier.input_length + earlier.output_length) {
    earlier.repeated_output = hit - earlier.input_length;
  }
}

/// Only the later turn has ids for the output that it repeats.
void borrow_ids(TraceRequest& earlier, const TraceRequest& later) {
  const std::uint32_t tokens = earlier.input_length + earlier.repeated_output;
  earlier.id_tokens = later.id_tokens;
  earlier.hash_ids.assign(later.hash_ids.begin(), later.hash_ids.begin() + (tokens - 1) / later.id_tokens + 1);
  earlier.block_size = later.block_size;
  earlier.block_ids = later.block_ids;
}

}  // namespace

void link_sessions(std::vector<TraceLine>& lines, TraceFile& file) {
  sort_by_time(lines, file);
  OpenTurns open;
  std::vector<std::pair<TraceRequest*, const TraceRequest*>> repeats;
  std::size_t lengthened = 0;
  std::size_t comparable = 0;
  std::size_t unrelated = 0;
  for (TraceLine& line : lines) {
    TraceRequest& request = line.request;
    TraceLine* earlier = open.exchange(line);
    if (earlier == nullptr) {
      request.session = line.session.value_or(hash_bytes("a session without a name", line.number));
      request.delay_ms.reset();
      continue;
    }
    follow(*earlier, line, file);
    if (line.dialect == Dialect::kvatlas) {
      find_repeated_output(earlier->request, line);
    } else if (line.dialect == Dialect::aiperf && !line.has_ids && !earlier->has_ids) {
      prepend_history(earlier->request, request);
      ++lengthened;
    } else if (line.dialect == Dialect::aiperf && earlier->request.input_length >= earlier->request.id_tokens) {
      ++comparable;
      unrelated += request.hash_ids.front() != earlier->request.hash_ids.front();
    }
    if (earlier->request.repeated_output > 0) repeats.emplace_back(&earlier->request, &request);
  }
  // A turn's own ids may change by borrowing, so the last turns go first.
  for (auto pair = repeats.rbegin(); pair != repeats.rend(); ++pair) borrow_ids(*pair->first, *pair->second);

  if (lengthened > 0) {
    file.assumptions.emplace_back(
        "In sessions without hash ids, \"input_length\" is taken to be a turn's new input, which follows all the "
        "earlier turns and replies, as in AIPerf.");
  }
  if (unrelated > comparable / 2) {
    file.assumptions.emplace_back(
        "Each line is taken to describe a whole prompt, but most later turns share no prefix with the turn before. If "
        "the lines describe only each turn's new input, the prompts here are too short and the hit rates too low.");
  }
}

}  // namespace kvatlas
