#include "bindings.hpp"

NB_MODULE(_core, module) {
  using namespace kvatlas::python;
  // Engines keep their managers in globals and cycles to the very end, which is no leak.
  nb::set_leak_warnings(false);
  module.attr("version") = KVATLAS_VERSION;
  bind_hashing(module);
  bind_events(module);
  bind_index(module);
  bind_tiers(module);
  bind_manager(module);
  bind_connector(module);
}
