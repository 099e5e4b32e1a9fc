"""Reports the statistics of the host and disk tiers on vLLM's /metrics and in its log."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvatlas._core import Offloader, Tier

# The metric name and help text for each field of a tier's statistics. They match those of BlockManager::metrics().
GAUGES = {
    "capacity": ("capacity_blocks", "Blocks that the tier can hold."),
    "cached": ("cached_blocks", "Registered blocks, in use or not."),
    "available": ("available_blocks", "Blocks that are free or evictable."),
}
COUNTERS = {
    "evicted": ("evicted_blocks_total", "Blocks evicted to make room."),
    "hits": ("hit_blocks_total", "Blocks that requests found in the tier."),
    "offloaded": ("offloaded_blocks_total", "Blocks copied in from a higher tier."),
    "offloads_dropped": ("dropped_offloads_total", "Offloads into the tier that were given up."),
    "failed": ("failed_blocks_total", "Copies into or out of the tier that failed."),
}


@dataclass
class TierStatistics(KVConnectorStats):  # type: ignore[misc]
    """The statistics that have changed since the last report.

    `data` maps a key such as "host cached" to a gauge's new value or a counter's increase.
    """

    def reset(self) -> None:
        self.data.clear()

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "TierStatistics") -> "TierStatistics":
        merged = dict(self.data)
        for key, value in other.data.items():
            merged[key] = value + (merged.get(key, 0) if key.split()[1] in COUNTERS else 0)
        return TierStatistics(merged)

    def reduce(self) -> dict[str, int]:
        return dict(self.data)


class StatisticsReader:
    def __init__(self, offloader: Offloader) -> None:
        self._offloader = offloader
        self._last: dict[str, int] = {}

    def changes(self) -> TierStatistics | None:
        data = {}
        for tier in (Tier.HOST, Tier.DISK):
            statistics = self._offloader.stats(tier)
            for field in (*GAUGES, *COUNTERS) if statistics.capacity else ():
                key, value = f"{tier.name.lower()} {field}", getattr(statistics, field)
                if value != self._last.get(key):
                    data[key] = value - (self._last.get(key, 0) if field in COUNTERS else 0)
                    self._last[key] = value
        return TierStatistics(data) if data else None


class TierMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {
            field: kind(name=f"kvatlas_tier_{name}", documentation=text, labelnames=[*self._labelnames, "tier"])
            for kind, table in ((self._gauge_cls, GAUGES), (self._counter_cls, COUNTERS))
            for field, (name, text) in table.items()
        }

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            tier, field = key.split()
            metric = self._metrics[field].labels(*self.per_engine_labelvalues[engine_idx], tier)
            (metric.inc if field in COUNTERS else metric.set)(value)
