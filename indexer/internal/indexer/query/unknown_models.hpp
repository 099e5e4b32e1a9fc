// Records requests for models that no worker has, so that the operator can see them. Without this, a client that
// misspells a model gets only errors or zero scores, and nobody is told why.
#pragma once

#include <mutex>

#include "indexer/catalog.hpp"

namespace kvatlas {

/// Says that nobody serves the model in that group, and what is served. With `own_group_only` it says nothing of
/// other groups, which may belong to other tenants.
std::string describe_unknown_model(const Catalog& catalog, std::string_view model, std::string_view routing_group,
                                   bool own_group_only);

/// Thread-safe.
class UnknownModels {
 public:
  struct Asked {
    std::string model;
    std::string routing_group;
    std::uint64_t requests = 0;
    Time last;
  };

  void note(std::string_view model, std::string_view routing_group, Time now);
  /// The 16 names most recently asked for.
  std::vector<Asked> recent() const;

 private:
  mutable std::mutex mutex_;
  std::vector<Asked> asked_;
};

}  // namespace kvatlas
