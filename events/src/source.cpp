#include <kvatlas/events/source.hpp>

#include <fmt/core.h>
#include <simdjson.h>

#include <cmath>
#include <stdexcept>

#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t max_name_bytes = 512;
constexpr std::size_t max_text_bytes = 2048;
/// Enough for 200 tensor-parallel ranks with IPv6 addresses.
constexpr std::size_t max_peer_address_bytes = 16384;

void check_text(std::string_view field, std::string_view text, std::size_t least, std::size_t most) {
  if (text.size() < least) throw std::invalid_argument(fmt::format("the {} is empty", field));
  if (text.size() > most) {
    throw std::invalid_argument(fmt::format("the {} has {} bytes; the limit is {}", field, text.size(), most));
  }
  if (!simdjson::validate_utf8(text)) throw std::invalid_argument(fmt::format("the {} is not UTF-8", field));
}

}  // namespace

void validate(const SourceKey& key) {
  check_text("model name", key.model, 1, max_name_bytes);
  check_text("routing group", key.routing_group, 1, max_name_bytes);
  check_text("worker id", key.worker, 1, max_name_bytes);
}

void validate(const Rates& rates) {
  for (const auto& [name, rate] : {std::pair{"prefill", rates.prefill_tokens_per_s},
                                   {"host", rates.host_tokens_per_s},
                                   {"disk", rates.disk_tokens_per_s}}) {
    if (std::isfinite(rate) && rate >= 0) continue;
    throw std::invalid_argument(fmt::format("the {} rate is {}, but must be 0 or more tokens a second", name, rate));
  }
}

void validate(const SourceInfo& info) {
  validate(info.rates);
  if (info.block_size != 0) check_block_size(info.block_size);
  check_text("worker's URL", info.url, 0, max_text_bytes);
  check_text("problem text", info.problem, 0, max_text_bytes);
  check_text("peer address", info.peer.address, 0, max_peer_address_bytes);
  for (const std::uint32_t group : info.group_blocks) {
    if (group == 0) throw std::invalid_argument("a tier's group of blocks cannot be empty");
  }
}

}  // namespace kvatlas
