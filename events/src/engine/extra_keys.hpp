// vLLM's `extra_keys`: for each block, what besides its tokens went into its hash. The entries are untagged: the
// adapter's name on every block, then images, then the salt on the first block of a prompt, then embedding digests.
#pragma once

#include "engine_event.hpp"

namespace kvatlas {

class ExtraKeys {
 public:
  struct Key {
    std::uint32_t block;
    std::uint64_t hash;
  };

  /// Returns false if the event has a list that lacks an entry for each block.
  bool read(const EngineEvent& event);

  std::string_view salt() const { return salt_; }
  /// The keys other than the adapter and the salt, in the order of their blocks.
  const std::vector<Key>& keys() const { return keys_; }

 private:
  void read_entry(MsgpackReader& reader, std::uint32_t block, const EngineEvent& event);

  std::string_view salt_;
  std::vector<Key> keys_;
};

}  // namespace kvatlas
