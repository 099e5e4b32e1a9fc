#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/table.hpp"
#include "tools/transfer_bench/transfer_bench.hpp"

namespace kvatlas::transfer_bench {
namespace {

constexpr double giga = 1e9;

const char* direction_of(const Scattered& row) { return row.to_device ? "to_device" : "to_host"; }

/// A row for each measurement that `cell` has something to say about, and a column for each method.
template <typename Cell>
std::string table(const Report& report, Cell cell) {
  std::vector<std::vector<std::string>> rows{{"direction", "piece", "blocks", "ceiling"}};
  for (const Method& method : report.scattered.front().methods) rows.back().push_back(method.name);
  for (const Scattered& row : report.scattered) {
    if (cell(row, row.methods.front()).empty()) continue;
    rows.push_back({direction_of(row), fmt::format("{} KiB", row.piece_bytes >> 10), std::to_string(row.blocks),
                    fmt::format("{:.1f}", row.ceiling_bytes_per_s / giga)});
    for (const Method& method : row.methods) rows.back().push_back(cell(row, method));
  }
  return format_table(rows);
}

}  // namespace

std::string to_text(const Report& report) {
  std::string text = report.hardware + "\n\nScattered blocks, in GB/s and as a share of one large copy (the ceiling)\n";
  text += table(report, [](const Scattered& row, const Method& method) {
    return fmt::format("{:.1f} ({:.0f}%)", method.bytes_per_s / giga,
                       100 * method.bytes_per_s / row.ceiling_bytes_per_s);
  });
  if (report.gpu) {
    text += "copy_each is a cudaMemcpyAsync for each piece, copy_batch is vLLM's way, and direct_kernel is KVBM's.\n\n";
    if (report.scattered.front().methods.front().slowdown) {
      text += "How much a decode-shaped matrix product slows beside them, and their GB/s meanwhile\n";
      text += table(report, [](const Scattered&, const Method& method) {
        if (!method.slowdown) return std::string();
        return fmt::format("{:+.1f}% at {:.1f}", 100 * *method.slowdown, method.loaded_bytes_per_s / giga);
      });
    } else {
      text += "To see how transfers slow a matrix product, put the folder of libcublas.so on LD_LIBRARY_PATH.\n";
    }
  }
  const Disk& disk = report.disk;
  text += fmt::format(
      "\nDisk, {}, in GB/s\n"
      "raw reads on {:<2} threads         {:6.2f}\n"
      "to the device, with checksums   {:6.2f} {:>4.0f}%\n"
      "from the device, with checksums {:6.2f}\n",
      disk.direct_io ? "with direct I/O" : "through the page cache, since it has no direct I/O", disk.raw_read_threads,
      disk.raw_read_bytes_per_s / giga, disk.to_device_bytes_per_s / giga,
      100 * disk.to_device_bytes_per_s / disk.raw_read_bytes_per_s, disk.from_device_bytes_per_s / giga);
  return text +
         fmt::format("\nAll {:.1f} GB of blocks arrived right.\n", static_cast<double>(report.verified_bytes) / giga);
}

std::string to_json(const Report& report) {
  nlohmann::json json;
  json["hardware"] = report.hardware;
  json["gpu"] = report.gpu;
  json["verified_bytes"] = report.verified_bytes;
  for (const Scattered& row : report.scattered) {
    auto& entry = json["scattered"].emplace_back();
    entry["direction"] = direction_of(row);
    entry["piece_bytes"] = row.piece_bytes;
    entry["block_bytes"] = row.block_bytes;
    entry["blocks"] = row.blocks;
    entry["ceiling_gb_per_s"] = row.ceiling_bytes_per_s / giga;
    for (const Method& method : row.methods) {
      auto& figures = entry["methods"][method.name];
      figures["gb_per_s"] = method.bytes_per_s / giga;
      figures["share"] = method.bytes_per_s / row.ceiling_bytes_per_s;
      if (!method.slowdown) continue;
      figures["product_slowdown"] = *method.slowdown;
      figures["loaded_gb_per_s"] = method.loaded_bytes_per_s / giga;
    }
  }
  auto& disk = json["disk"];
  disk["direct_io"] = report.disk.direct_io;
  disk["raw_read_gb_per_s"] = report.disk.raw_read_bytes_per_s / giga;
  disk["raw_read_threads"] = report.disk.raw_read_threads;
  disk["to_device_gb_per_s"] = report.disk.to_device_bytes_per_s / giga;
  disk["from_device_gb_per_s"] = report.disk.from_device_bytes_per_s / giga;
  disk["share"] = report.disk.to_device_bytes_per_s / report.disk.raw_read_bytes_per_s;
  return json.dump() + "\n";
}

}  // namespace kvatlas::transfer_bench
