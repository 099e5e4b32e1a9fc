#include "tests/indexer/engine_model.hpp"

#include <algorithm>
#include <msgpack/pack.hpp>
#include <sstream>
#include <utility>

#include "events/block_hashing.hpp"

namespace kvatlas::test {
namespace {

struct Packer {
  Packer& text(std::string_view word) {
    pack.pack_str(word.size()).pack_str_body(word.data(), word.size());
    return *this;
  }
  Packer& numbers(auto list) {
    pack.pack_array(list.size());
    for (const std::uint64_t number : list) pack.pack_uint64(number);
    return *this;
  }

  std::ostringstream bytes;
  msgpack::packer<std::ostringstream> pack{bytes};
};

std::string stored_event(const SaltedTokens& prompt, std::span<const std::uint64_t> names, std::size_t first) {
  const std::size_t count = names.size() - first;
  const bool names_salt = first == 0 && !prompt.salt.empty();
  Packer event;
  event.pack.pack_array(names_salt ? 9 : 5);
  event.text("BlockStored").numbers(names.subspan(first));
  first == 0 ? event.pack.pack_nil() : event.pack.pack_uint64(names[first - 1]);
  event.numbers(std::span(prompt.tokens).subspan(first * EngineModel::block_size, count * EngineModel::block_size));
  event.pack.pack_uint32(EngineModel::block_size);
  if (names_salt) {
    event.pack.pack_nil().pack_nil().pack_nil().pack_array(count).pack_array(1);
    event.text(prompt.salt);
    for (std::size_t block = 1; block < count; ++block) event.pack.pack_nil();
  }
  return event.bytes.str();
}

}  // namespace

std::vector<std::uint64_t> EngineModel::names_of(const SaltedTokens& prompt) {
  std::vector<std::uint64_t> names;
  std::uint64_t name = hash_bytes(prompt.salt);
  for (std::size_t at = 0; at + block_size <= prompt.tokens.size(); at += block_size) {
    name = hash_bytes({reinterpret_cast<const char*>(&prompt.tokens[at]), block_size * sizeof(Token)}, name);
    names.push_back(name);
  }
  return names;
}

std::size_t EngineModel::held_blocks(const SaltedTokens& prompt) const {
  const std::vector<std::uint64_t> names = names_of(prompt);
  return std::ranges::find_if_not(names, [&](std::uint64_t name) { return blocks_.contains(name); }) - names.begin();
}

void EngineModel::compute(const SaltedTokens& prompt, std::size_t in_use, std::size_t blocks) {
  const std::vector<std::uint64_t> names = names_of(prompt);
  const std::size_t held = held_blocks(prompt);
  for (std::size_t block = in_use; block < blocks; ++block) ++blocks_[names[block]].users;
  make_room();
  if (held < blocks) events_.push_back(stored_event(prompt, std::span(names).first(blocks), held));
}

void EngineModel::release(const SaltedTokens& prompt, std::size_t in_use) {
  const std::vector<std::uint64_t> names = names_of(prompt);
  while (in_use-- > 0) {
    Block& block = blocks_.at(names[in_use]);
    --block.users;
    block.released = ++releases_;
  }
}

void EngineModel::make_room() {
  while (blocks_.size() > capacity_blocks_) {
    const auto oldest = std::ranges::min_element(
        blocks_, {}, [](const auto& entry) { return std::pair(entry.second.users > 0, entry.second.released); });
    if (oldest->second.users > 0) return;
    Packer event;
    event.pack.pack_array(2);
    event.text("BlockRemoved").numbers(std::array{oldest->first});
    events_.push_back(event.bytes.str());
    blocks_.erase(oldest);
  }
}

std::string EngineModel::take_batch() {
  if (events_.empty()) return {};
  Packer batch;
  batch.pack.pack_array(2).pack_double(0.5 + static_cast<double>(releases_)).pack_array(events_.size());
  for (const std::string& event : std::exchange(events_, {})) batch.bytes << event;
  return batch.bytes.str();
}

}  // namespace kvatlas::test
