"""Reports the statistics of the host and disk tiers on vLLM's /metrics and in its log."""

from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvatlas._offload.tiers import Tiers

SECONDS_BETWEEN_REPORTS = 0.25

# The metric name and help text for each of Tiers.statistics(). They match those of BlockManager::metrics().
GAUGES = {
    "capacity": ("capacity_blocks", "Blocks that the tier can hold."),
    "cached": ("cached_blocks", "Registered blocks, in use or not."),
    "available": ("available_blocks", "Blocks that are free or evictable."),
    "tokens_per_second": ("tokens_per_second", "The measured rate of loading from the tier, or of prefill."),
}
COUNTERS = {
    "evicted": ("evicted_blocks_total", "Blocks evicted to make room."),
    "hits": ("hit_blocks_total", "Blocks that requests found in the tier."),
    "offloaded": ("offloaded_blocks_total", "Blocks copied in from a higher tier."),
    "offloads_dropped": ("dropped_offloads_total", "Offloads into the tier that were given up."),
    "failed": ("failed_blocks_total", "Copies into or out of the tier that failed."),
    "passed_over": ("passed_over_blocks_total", "Blocks in the tier that were computed, because that was quicker."),
}
# These are named kvatlas_peer_..., and have no tier.
PEER_COUNTERS = {
    "fetches": ("fetches_total", "Fetches from peers that have ended."),
    "fetched": ("fetched_blocks_total", "Blocks that came from peers."),
    "lent": ("lent_blocks_total", "Blocks that were lent to peers."),
    "collisions": ("collisions_total", "Lookups that found a block with the right hash and the wrong seal."),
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
            merged[key] = value + (0 if key.split()[1] in GAUGES else merged.get(key, 0))
        return TierStatistics(merged)

    def reduce(self) -> dict[str, float]:
        return dict(self.data)


class StatisticsReader:
    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._last: dict[tuple[str, str], float] = {}
        self._due = 0.0

    def changes(self, engine_is_idle: bool) -> TierStatistics | None:
        """A busy engine asks at every step. For an idle one, this may be the last step for a long time."""
        now = self._tiers.rates.clock()
        if now < self._due and not engine_is_idle:
            return None
        self._due = now + SECONDS_BETWEEN_REPORTS
        last, self._last = self._last, self._tiers.statistics()
        data = {
            f"{tier} {field}": value - (0 if field in GAUGES else last.get((tier, field), 0))
            for (tier, field), value in self._last.items()
            if value != last.get((tier, field))
        }
        return TierStatistics(data) if data else None


class TierMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics = {
            field: kind(name=f"kvatlas_tier_{name}", documentation=text, labelnames=[*self._labelnames, "tier"])
            for kind, table in ((self._gauge_cls, GAUGES), (self._counter_cls, COUNTERS))
            for field, (name, text) in table.items()
        }
        for field, (name, text) in PEER_COUNTERS.items():
            labels = [*self._labelnames, "outcome"] if field == "fetches" else self._labelnames
            self._metrics[field] = self._counter_cls(name=f"kvatlas_peer_{name}", documentation=text, labelnames=labels)

    def observe(self, transfer_stats_data: dict[str, float], engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            tier, field = key.split()
            own_label = [] if tier == "peer" else [tier]
            metric = self._metrics[field].labels(*self.per_engine_labelvalues[engine_idx], *own_label)
            (metric.set if field in GAUGES else metric.inc)(value)
