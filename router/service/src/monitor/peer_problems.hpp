// The part of the diagnosis that concerns fetches between workers, and workers with roles.
#pragma once

#include "service/monitor/report.hpp"

namespace kvatlas {

void examine_peers(Report& report);
void examine_roles(Report& report);

}  // namespace kvatlas
