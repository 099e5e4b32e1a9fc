#include "report.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/table.hpp"

namespace kvatlas::logs {
namespace {

using Json = nlohmann::ordered_json;

std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

Json or_null(const std::optional<std::string>& text) { return text ? Json(*text) : Json(); }

void add_key(const SourceKey& key, Json& json) {
  json["worker_id"] = key.worker;
  json["dp_rank"] = key.dp_rank;
  json["model_name"] = key.model == unnamed_model ? Json() : Json(key.model);
  json["routing_group"] = key.routing_group;
}

Json by_tier(const std::array<std::uint64_t, tier_count>& values) {
  return {{"gpu", values[0]}, {"cpu", values[1]}, {"disk", values[2]}};
}

std::string model_label(const SourceKey& key) {
  return key.routing_group == SourceKey{}.routing_group ? key.model : key.model + ":" + key.routing_group;
}

SourceCounts counts_of(const SourceTally& tally) { return tally.source ? tally.source->counts() : SourceCounts{}; }

void print_json(const LogState& state, const InputTotals& totals, const Timeline& timeline) {
  Json workers = Json::array();
  state.each_tally([&](const SourceKey& key, const SourceTally& tally) {
    const SourceCounts counts = counts_of(tally);
    Json& worker = workers.emplace_back();
    add_key(key, worker);
    worker["block_size"] = tally.block_size > 0 ? Json(tally.block_size) : Json();
    worker["left"] = !tally.source;
    worker["blocks"] = by_tier(counts.blocks);
    for (const auto& [name, value] : {std::pair{"peak_blocks", tally.peak_blocks},
                                      {"stored_blocks", tally.stored_blocks},
                                      {"removed_blocks", tally.removed_blocks},
                                      {"clears", tally.clears},
                                      {"gaps", tally.gaps},
                                      {"orphan_blocks", counts.orphan_blocks},
                                      {"orphaned_blocks", tally.orphaned_blocks},
                                      {"unknown_names", tally.unknown_names}}) {
      worker[name] = value;
    }
    worker["skipped"] = Json::object();
    for (const auto& [reason, count] : tally.skipped) worker["skipped"][std::string(reason)] = count;
  });
  Json summary;
  summary["lines"] = totals.lines;
  summary["damaged_lines"] = totals.damaged_lines;
  summary["torn_files"] = totals.torn_files;
  summary["first_time"] = or_null(timeline.first_time());
  summary["last_time"] = or_null(timeline.last_time());
  summary["duration_s"] = timeline.duration_s();
  summary["workers"] = std::move(workers);
  fmt::print("{}\n", dump(summary));
}

std::string notes_on(const SourceTally& tally) {
  std::string notes;
  const auto note = [&](bool applies, const std::string& text) {
    if (applies) notes += (notes.empty() ? "" : "; ") + text;
  };
  note(!tally.source, "left");
  note(tally.clears > 0, fmt::format("clears: {}", tally.clears));
  note(tally.unknown_names > 0, fmt::format("unknown blocks named: {}", tally.unknown_names));
  for (const auto& [reason, count] : tally.skipped) note(true, fmt::format("skipped as {}: {}", reason, count));
  return notes;
}

void print_text(const LogState& state, const InputTotals& totals, const Timeline& timeline) {
  std::vector<std::vector<std::string>> rows{
      {"WORKER", "RANK", "MODEL", "GPU", "CPU", "DISK", "PEAK", "STORED", "REMOVED", "GAPS", "ORPHANS", "NOTES"}};
  state.each_tally([&](const SourceKey& key, const SourceTally& tally) {
    const SourceCounts counts = counts_of(tally);
    auto& row = rows.emplace_back(std::vector{key.worker, std::to_string(key.dp_rank), model_label(key)});
    for (const std::uint64_t figure : {counts.blocks[0], counts.blocks[1], counts.blocks[2], tally.peak_blocks,
                                       tally.stored_blocks, tally.removed_blocks, tally.gaps, counts.orphan_blocks}) {
      row.push_back(std::to_string(figure));
    }
    row.push_back(notes_on(tally));
  });
  fmt::print("{} lines", totals.lines);
  if (totals.damaged_lines > 0) fmt::print(", {} of them damaged", totals.damaged_lines);
  if (timeline.first_time()) fmt::print(", from {} to {}", *timeline.first_time(), *timeline.last_time());
  fmt::print("{}", rows.size() > 1 ? "; figures are in blocks\n\n" + format_table(rows) : "; no workers\n");
}

}  // namespace

void print_summary(const LogState& state, const InputTotals& totals, const Timeline& timeline, bool json) {
  (json ? print_json : print_text)(state, totals, timeline);
}

void PrefixPrinter::print(const PrefixChange& change, const std::optional<std::string>& time,
                          const std::string& place) {
  if (json_) {
    Json json;
    json["time"] = or_null(time);
    json["prefix"] = change.prefix;
    json["change"] = change.change;
    add_key(change.source, json);
    json["tokens"] = by_tier(change.tokens);
    json["line"] = place;
    fmt::print("{}{}", started_ ? "," : "{\"changes\":[", dump(json));
  } else {
    // Rows go out as they come, so the widths are fixed and the text that may be long comes last.
    const std::string when = time.value_or("-");
    const std::size_t width = std::max<std::size_t>(when.size(), 12);
    constexpr auto format = "{:<{}}  {:>6}  {:<8}  {:>7}  {:>7}  {:>7}  {:<20}  {}\n";
    if (!started_) fmt::print(format, "TIME", width, "PREFIX", "CHANGE", "GPU", "CPU", "DISK", "WORKER/RANK", "LINE");
    fmt::print(format, when, width, change.prefix, change.change, change.tokens[0], change.tokens[1], change.tokens[2],
               printable(fmt::format("{}/{}", change.source.worker, change.source.dp_rank)), printable(place));
  }
  started_ = true;
}

void PrefixPrinter::finish() {
  if (json_) {
    fmt::print("{}]}}\n", started_ ? "" : "{\"changes\":[");
  } else if (!started_) {
    fmt::print("No worker held even the first block. Check the tokens, and that they fill a block.\n");
  }
}

}  // namespace kvatlas::logs
