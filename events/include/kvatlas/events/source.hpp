// A source is the KV cache of one data-parallel rank of one worker. These types identify and describe it.
#pragma once

#include <kvatlas/events/fetch.hpp>

#include <array>
#include <compare>
#include <string>

namespace kvatlas {

/// Each text is UTF-8 of 1 to 512 bytes. Sources of different models or routing groups never match each other.
struct SourceKey {
  std::string model;
  std::string routing_group = "default";
  std::string worker;
  std::uint32_t dp_rank = 0;

  friend auto operator<=>(const SourceKey&, const SourceKey&) = default;
};

/// How fast a worker gets a prompt's KV onto its device: by computing it, or by loading it from a lower tier. Routers
/// price a hit in a lower tier by these. A rate that has not been measured is 0.
struct Rates {
  float prefill_tokens_per_s = 0;
  float host_tokens_per_s = 0;
  float disk_tokens_per_s = 0;

  friend bool operator==(const Rates&, const Rates&) = default;
};

/// What a source says about itself in each heartbeat.
struct SourceInfo {
  /// Tokens in a block, or 0 while that is unknown. If it changes, the source's blocks are forgotten.
  std::uint32_t block_size = 0;
  /// Where its requests go, such as "http://host:8000"; empty if they do not go through the proxy.
  std::string url;
  /// The blocks that each tier can hold; 0 if unknown or absent.
  std::array<std::uint64_t, tier_count> capacity_blocks{};
  /// For each tier, how many consecutive blocks it stores as one unit. Only whole, aligned groups count as a hit.
  std::array<std::uint32_t, tier_count> group_blocks{1, 1, 1};
  std::uint32_t running_requests = 0;
  std::uint32_t waiting_requests = 0;
  /// False if the publisher runs outside the engine, as a relay does. Its heartbeats then do not prove that the engine
  /// is up.
  bool in_engine = true;
  /// False if some of the cache's history is lost, so that it may hold blocks that were not announced.
  bool history_complete = true;
  /// Something that an operator should hear about, with its remedy; empty if all is well.
  std::string problem;
  Rates rates;
  /// The tiers in which a hit must end at a resume point, as with a hybrid model. See resume_point.hpp.
  std::array<bool, tier_count> needs_resume_points{};
  /// The block manager fills this in.
  PeerInfo peer;

  friend bool operator==(const SourceInfo&, const SourceInfo&) = default;
};

/// Throws std::invalid_argument, naming the field, if a value is outside its limits.
void validate(const SourceKey& key);
void validate(const SourceInfo& info);
void validate(const Rates& rates);

}  // namespace kvatlas
