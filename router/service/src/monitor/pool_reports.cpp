#include "service/monitor/report.hpp"

namespace kvatlas {

std::vector<PoolReport> pool_reports(const std::map<PoolName, PoolPressure>& pressures, const Report& report) {
  std::vector<PoolReport> pools;
  for (const SourceReport& source : report.sources) {
    const PoolName name{source.key().model, source.key().routing_group};
    if (pools.empty() || pools.back().name != name) {
      const auto pressure = pressures.find(name);
      pools.push_back({pressure == pressures.end() ? PoolPressure{} : pressure->second, name});
      if (const auto line = report.queue.lines.find(name); line != report.queue.lines.end())
        pools.back().waiting = line->second;
    }
    pools.back().workers += source.serving(report.now) ? 1 : 0;
  }
  return pools;
}

}  // namespace kvatlas
