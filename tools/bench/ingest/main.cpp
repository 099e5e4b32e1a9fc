// Where the CPU time of reading vLLM's events goes, and what msgpack-cxx would add to it.
//
// usage: bench_ingest [TRACE [REQUESTS]]
#define MSGPACK_NO_BOOST
#include <fmt/core.h>

#include <msgpack.hpp>

#include "events/engine/engine_stream.hpp"
#include "indexer/catalog.hpp"
#include "measure.hpp"
#include "tools/opstream/op_stream.hpp"
#include "tools/workload/generate.hpp"

namespace kvatlas::bench {
namespace {

constexpr int rounds = 5;
constexpr FleetShape shape{.workers = 8};

struct Batch {
  std::uint32_t worker;
  std::string payload;
};

struct Stream {
  std::vector<Batch> batches;
  std::uint64_t stored_blocks = 0;
  std::uint64_t removed_blocks = 0;
};

// As vLLM 0.10.2 writes it.
std::string encode(const EngineStep& step) {
  msgpack::sbuffer buffer;
  msgpack::packer packer(buffer);
  const auto pack_name = [&](BlockName name) { packer.pack_uint64(static_cast<std::uint64_t>(name)); };
  packer.pack_array(3).pack_double(wall_seconds()).pack_array(step.removed.size() + 1);
  for (const BlockName name : step.removed) {
    packer.pack_array(3).pack("BlockRemoved").pack_array(1);
    pack_name(name);
    packer.pack("GPU");
  }
  packer.pack_array(7).pack("BlockStored").pack_array(step.stored.size());
  for (const StoredBlock& block : step.stored) pack_name(block.name);
  step.parent ? pack_name(*step.parent) : void(packer.pack_nil());
  packer.pack_array(step.tokens.size());
  for (const Token token : step.tokens) packer.pack_uint32(token);
  packer.pack(shape.block_size).pack_nil().pack("GPU").pack(0);
  return {buffer.data(), buffer.size()};
}

void parse_with_empty_visitor(const Stream& stream) {
  for (const Batch& batch : stream.batches) {
    msgpack::null_visitor visitor;
    if (!msgpack::parse(batch.payload.data(), batch.payload.size(), visitor)) throw std::runtime_error("bad msgpack");
  }
}

// Returns how many blocks the events named, or with `indexed`, how many the index holds at the end.
std::uint64_t ingest(const Stream& stream, bool indexed) {
  Catalog catalog;
  std::vector<std::shared_ptr<CatalogSource>> sources;
  std::vector<std::unique_ptr<EngineStream>> streams;
  for (std::uint32_t worker = 0; worker < shape.workers; ++worker) {
    sources.push_back(catalog.open({.model = "m", .worker = std::to_string(worker)}, FeedKind::zmq, true));
    streams.push_back(std::make_unique<EngineStream>(EngineOptions{}));
  }
  std::uint64_t named = 0;
  EventBatch events;
  for (const Batch& batch : stream.batches) {
    EngineStream& engine = *streams[batch.worker];
    engine.live(engine.totals().batches, batch.payload, {}, events);
    if (indexed) sources[batch.worker]->apply(events);
    named += events.block_count();
    events.reset();
  }
  std::uint64_t held = 0;
  for (const auto& source : sources) held += source->counts().blocks[0];
  return indexed ? held : named;
}

int run(const std::vector<std::string>& arguments) {
  Trace trace = arguments.empty() ? generate_trace(named_workload("chat", shape.workers)) : read_trace(arguments[0]);
  trace.resize(std::min<std::size_t>(trace.size(), arguments.size() > 1 ? std::stoul(arguments[1]) : 3000));
  Stream stream;
  const std::uint64_t held = play_requests(trace, shape, [&](const PlayedRequest& request) {
    for (const EngineStep& step : request.steps) {
      stream.batches.push_back({request.worker, encode(step)});
      stream.stored_blocks += step.stored.size();
      stream.removed_blocks += step.removed.size();
    }
  });

  const auto check = [](std::uint64_t found, std::uint64_t expected) {
    if (found != expected) throw std::runtime_error(fmt::format("{} blocks were found, not {}", found, expected));
  };
  const std::pair<const char*, std::function<void()>> passes[] = {
      {"msgpack-cxx with an empty visitor", [&] { parse_with_empty_visitor(stream); }},
      {"decode, hash and batch", [&] { check(ingest(stream, false), stream.stored_blocks + stream.removed_blocks); }},
      {"the same, and index", [&] { check(ingest(stream, true), held); }}};
  std::vector<double> seconds[std::size(passes)];
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t pass = 0; pass < std::size(passes); ++pass) {
      const double start = cpu_seconds();
      passes[pass].second();
      seconds[pass].push_back(cpu_seconds() - start);
    }
  }
  fmt::print("{} batches store {} blocks and remove {}. CPU time for each stored block, median of {}:\n",
             stream.batches.size(), stream.stored_blocks, stream.removed_blocks, rounds);
  for (std::size_t pass = 0; pass < std::size(passes); ++pass) {
    fmt::print("{:<36}{:6.1f} ns\n", passes[pass].first,
               percentile(seconds[pass], 50) * 1e9 / static_cast<double>(stream.stored_blocks));
  }
  return 0;
}

}  // namespace
}  // namespace kvatlas::bench

int main(int argc, char** argv) { return kvatlas::bench::run_main(argc, argv, kvatlas::bench::run); }
