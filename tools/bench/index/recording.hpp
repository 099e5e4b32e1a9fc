// An operation stream as an array of 64-bit words, so that programs in any language can play the same one.
//
//   workers, requests, block operations, blocks held at the end
//   for each request: prompt blocks, checksum of the right answer, worker, steps; the prompt's local hashes
//     for each step: removed, stored, whether there is a parent, parent; the removed names; a name and a local hash
//     for each stored block
#pragma once

#include "tools/opstream/op_stream.hpp"

namespace kvatlas::bench {

/// One worker's share of an answer's checksum.
constexpr std::uint64_t score(std::uint64_t worker, std::uint32_t blocks) {
  const std::uint64_t weight = (worker + 1) * 0x9e3779b97f4a7c15U;
  return (weight ^ weight >> 32) * blocks;
}

class Recording {
 public:
  struct Step {
    std::span<const BlockName> removed;
    std::optional<BlockName> parent;
    std::span<const StoredBlock> stored;
  };
  struct Request {
    std::span<const LocalHash> hashes;
    std::uint64_t checksum;
    std::uint32_t worker;
    std::vector<Step> steps;
  };

  /// With `head_first`, each step's removals are reversed, as SGLang sends them.
  Recording(const Trace& trace, FleetShape shape, bool head_first = false);
  explicit Recording(const std::string& path);
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  void save(const std::string& path) const;

  std::uint32_t workers() const { return static_cast<std::uint32_t>(words_[0]); }
  /// Hashes looked up, stored and removed.
  std::uint64_t operations() const { return words_[2]; }
  std::uint64_t held_blocks() const { return words_[3]; }
  const std::vector<Request>& requests() const { return requests_; }

 private:
  void parse();

  /// The words are either these or a mapped file.
  std::vector<std::uint64_t> made_;
  std::span<const std::uint64_t> words_;
  std::vector<Request> requests_;
};

}  // namespace kvatlas::bench
