// Keeps the outcome of /select for a short while, so that POST /reservations can book it by its id.
#pragma once

#include <list>
#include <unordered_map>

#include "routing/select/prompt.hpp"

namespace kvatlas::api {

/// Thread-safe. It holds at most 4,096 selections and 32 MiB of hashes, for two minutes.
class SelectionCache {
 public:
  struct Selection {
    SourceKey source;
    Prompt prompt;
  };

  /// Replaces one with the same id. The prompt's tokens are not kept.
  void put(const std::string& id, Selection selection, Time now);
  std::optional<Selection> take(const std::string& id, Time now);

 private:
  struct Entry {
    std::string id;
    Selection selection;
    Time time;
  };

  Entry remove(std::list<Entry>::iterator entry);

  std::mutex mutex_;
  /// Oldest first.
  std::list<Entry> entries_;
  std::unordered_map<std::string, std::list<Entry>::iterator> by_id_;
  std::size_t hashes_ = 0;
};

}  // namespace kvatlas::api
