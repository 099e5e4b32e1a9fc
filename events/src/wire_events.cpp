// The packed form of events, inside batches and snapshot chunks.
#include <fmt/core.h>

#include <algorithm>

#include "events/wire.hpp"
#include "wire_bytes.hpp"

namespace kvatlas::wire {
namespace {

enum class EventKind : std::uint8_t { stored_root = 1, stored_child = 2, stored_by_name = 3, removed = 4, cleared = 5 };

static_assert(sizeof(StoredBlock) == 16 && sizeof(BlockName) == 8, "arrays of these are copied as they are");

class Packer final : public EventSink {
 public:
  explicit Packer(std::size_t max_bytes) : max_bytes_(std::max(max_bytes, least_room)) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    while (!blocks.empty()) {
      const auto part = add(parent ? EventKind::stored_child : EventKind::stored_root, tier, parent, blocks);
      parent = part.back().name;
      blocks = blocks.subspan(part.size());
    }
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    add_names(EventKind::stored_by_name, tier, names);
  }
  void removed(Tier tier, std::span<const BlockName> names) override { add_names(EventKind::removed, tier, names); }
  void cleared() override { add<BlockName>(EventKind::cleared, Tier::device, std::nullopt, {}); }

  std::vector<std::string> pieces{1};

 private:
  static constexpr std::size_t head_bytes = 6 + sizeof(BlockName);
  static constexpr std::size_t least_room = head_bytes + sizeof(StoredBlock);

  void add_names(EventKind kind, Tier tier, std::span<const BlockName> names) {
    while (!names.empty()) names = names.subspan(add(kind, tier, std::nullopt, names).size());
  }

  /// Writes one event with as many items as fit, and returns those.
  template <typename Item>
  std::span<const Item> add(EventKind kind, Tier tier, std::optional<BlockName> parent, std::span<const Item> items) {
    if (pieces.back().size() + least_room > max_bytes_) pieces.emplace_back();
    std::string& bytes = pieces.back();
    items = items.first(std::min(items.size(), (max_bytes_ - bytes.size() - head_bytes) / sizeof(Item)));
    put(bytes, kind);
    put(bytes, tier);
    put(bytes, static_cast<std::uint32_t>(items.size()));
    if (parent) put(bytes, *parent);
    if (!items.empty()) bytes.append(reinterpret_cast<const char*>(items.data()), items.size_bytes());
    return items;
  }

  std::size_t max_bytes_;
};

template <typename Item>
void copy_into(std::span<Item> items, std::string_view bytes) {
  if (!items.empty()) std::memcpy(items.data(), bytes.data(), bytes.size());
}

}  // namespace

std::vector<std::string> pack_events(const EventBatch& events, std::size_t max_bytes) {
  Packer packer(max_bytes);
  events.play(packer);
  return std::move(packer.pieces);
}

void unpack_events(std::string_view bytes, EventBatch& events) {
  Reader reader(bytes);
  while (!reader.rest().empty()) {
    const auto kind = reader.get<EventKind>();
    const auto tier = reader.get<Tier>();
    const std::size_t count = reader.get<std::uint32_t>();
    if (static_cast<std::size_t>(tier) >= tier_count) {
      throw DecodeError(fmt::format("an event names the unknown tier {}", static_cast<int>(tier)));
    }
    if (kind == EventKind::stored_root || kind == EventKind::stored_child) {
      std::optional<BlockName> parent;
      if (kind == EventKind::stored_child) parent = reader.get<BlockName>();
      const std::string_view blocks = reader.take(count * sizeof(StoredBlock));
      copy_into(events.add_stored(tier, parent, count), blocks);
    } else if (kind == EventKind::removed) {
      const std::string_view names = reader.take(count * sizeof(BlockName));
      copy_into(events.add_removed(tier, count), names);
    } else if (kind == EventKind::stored_by_name) {
      for (std::size_t at = 0; at < count; ++at) {
        const auto name = reader.get<BlockName>();
        events.stored_by_name(tier, {&name, 1});
      }
    } else if (kind == EventKind::cleared) {
      events.cleared();
    } else {
      throw DecodeError(fmt::format("an event has the unknown kind {}", static_cast<int>(kind)));
    }
  }
}

}  // namespace kvatlas::wire
