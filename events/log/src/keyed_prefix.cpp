#include "keyed_prefix.hpp"

#include <charconv>
#include <stdexcept>

#include "events/prefix_digest.hpp"

namespace kvatlas::logs {
namespace {

constexpr std::size_t hash_digits = 14;
/// They take about 2 GiB.
constexpr std::size_t max_followed_blocks = 32 << 20;

}  // namespace

bool KeyedPrefix::is_one(std::string_view text) {
  const std::size_t colon = text.find_first_not_of("0123456789");
  return colon > 0 && colon < 10 && text[colon] == ':' && text.size() == colon + 1 + hash_digits &&
         text.find_first_not_of("0123456789abcdef", colon + 1) == std::string_view::npos;
}

KeyedPrefix::KeyedPrefix(const std::string& text, std::function<std::uint64_t(std::uint64_t)> encrypt)
    : encrypt_(std::move(encrypt)) {
  if (!encrypt_) throw std::invalid_argument("a prefix hash needs --trace-key-file, with the key that the router had");
  const char* const end = text.data() + text.size();
  std::from_chars(text.data(), end, length_);
  std::from_chars(end - hash_digits, end, hash_, 16);
}

void KeyedPrefix::stored(Tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  std::optional<std::uint32_t> last;
  if (parent) {
    const auto known = names_->find(*parent);
    if (known == names_->end()) return;
    last = known->second;
  }
  for (const StoredBlock& block : blocks) {
    const Block next{last.value_or(0), last ? blocks_[*last].length + 1 : 1, block.local};
    if (next.length > length_ || !found_.empty()) return;
    if (blocks_.size() == max_followed_blocks) {
      throw std::runtime_error("the logs store too many blocks to search for a prefix hash; give fewer files");
    }
    const auto [name, is_new] = names_->try_emplace(block.name);
    const bool same =
        !is_new && blocks_[name->second].parent == next.parent && blocks_[name->second].local == next.local;
    if (!same) {
      name->second = static_cast<std::uint32_t>(blocks_.size());
      blocks_.push_back(next);
      if (next.length == length_) test(name->second);
    }
    last = name->second;
  }
}

void KeyedPrefix::test(std::uint32_t last) {
  std::vector<LocalHash> chain(length_);
  for (auto place = chain.rbegin(); place != chain.rend(); ++place, last = blocks_[last].parent) {
    *place = blocks_[last].local;
  }
  if (encrypt_(prefix_digest(chain)) == hash_) found_ = std::move(chain);
}

}  // namespace kvatlas::logs
