// A slice of the operation stream, encoded as the servers will get it.
#pragma once

#include <string>
#include <vector>

#include "events/flat_map.hpp"
#include "tools/opstream/op_stream.hpp"

namespace kvatlas::bench {

inline constexpr std::uint32_t worker_count = 64;

struct Query {
  std::string body;
  /// Matched tokens for each worker, once every earlier round has been applied.
  std::vector<std::uint32_t> expected_tokens;
};

struct Message {
  std::uint32_t worker;
  std::string payload;
};

/// The queries of some requests, and then the events that serving them causes.
struct Round {
  std::vector<Query> queries;
  std::vector<Message> messages;
  /// Each worker's last message stores one block, which this query finds once all its events have been applied.
  Query marker;
  std::uint64_t events = 0;
  std::uint64_t blocks = 0;
  std::uint64_t prompt_tokens = 0;
};

class RoundBuilder {
 public:
  explicit RoundBuilder(std::uint32_t block_size) : block_size_(block_size) {}

  void add(const PlayedRequest& request);
  std::size_t requests() const { return round_.queries.size(); }
  Round finish();

 private:
  struct Change {
    BlockName name;
    std::uint32_t worker;
    bool stored;
  };

  std::vector<std::uint32_t> match(std::span<const LocalHash> prompt) const;
  void add_message(std::uint32_t worker, const EngineStep& step);

  const std::uint32_t block_size_;
  Round round_;
  std::uint32_t rounds_ = 0;

  // The model: which workers held each block when the round began, one bit each, and what has changed since.
  FlatMap<BlockName, std::uint64_t> holders_;
  std::vector<Change> changes_;
};

}  // namespace kvatlas::bench
