"""Starts the block manager beside an engine's scheduler, and looks after it."""

import logging
import threading
import time
from collections.abc import Callable

from kvatlas._core import Leader, Offloader, Tier
from kvatlas._offload.adapters import AdapterKeys
from kvatlas._offload.groups import CacheGroup, CacheGroups
from kvatlas._offload.hits import Hit
from kvatlas._offload.placement import Placement
from kvatlas._offload.rates import Rates

TICK_SECONDS = 1.0
TICKS_BETWEEN_SAVES = 60
CLOSING_SECONDS = 5.0

# The fields of TierStats that a connector reports, and "passed_over". The first are levels, and the rest are totals.
LEVELS = ("capacity", "cached", "available")
TOTALS = ("evicted", "hits", "offloaded", "offloads_dropped", "failed")
PEER_TOTALS = ("fetched", "lent", "collisions")


class Tiers:
    def __init__(
        self,
        placement: Placement,
        groups: CacheGroups,
        *,
        model: str,
        log: logging.Logger,
        keep_events: bool = False,
        fails_whole_requests: bool = False,
        device_blocks: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Waits for every Rank. With `keep_events`, the caller must take the tiers' events from `offloader`.

        `fails_whole_requests` is for an engine that cannot recompute from the first block that failed to load.
        `device_blocks` is what routers are told of the GPU's cache, if the ranks have lent other memory than that.
        """
        self.settings = settings = placement.settings
        self.groups, self.log = groups, log
        self.fails_whole_requests = fails_whole_requests or bool(groups.others)
        if settings.peer_listen and groups.others:
            raise ValueError("kvatlas cannot fetch a hybrid model's windows and states from peers; unset peer_listen")
        with placement.meeting():
            leader = Leader(
                placement.leader_address,
                ranks=placement.ranks,
                group=placement.engine_id,
                start_timeout=settings.start_timeout_s,
                timeout=settings.transfer_timeout_s,
            )
        self.offloader = Offloader(
            leader,
            groups.chain.block_size,
            disk_filter=settings.disk_filter,
            keep_events=keep_events,
            nats=settings.nats,
            namespace=settings.namespace,
            model=settings.model or model,
            worker=settings.worker,
            routing_group=settings.routing_group,
            dp_rank=placement.dp_rank,
            url=settings.url,
            groups=[(group.index, group.block_size, _window_for_routers(group)) for group in groups.others],
            device_blocks=device_blocks,
        )
        host, disk = self.offloader.stats(Tier.HOST), self.offloader.stats(Tier.DISK)
        self.host_blocks, self.disk_blocks = host.capacity, disk.capacity
        log.info("kvatlas: %d host blocks, %d disk blocks, %d restored", host.capacity, disk.capacity, disk.cached)

        folder = placement.disk_dir if settings.has_disk else None
        self.adapters = AdapterKeys(
            folder and folder / "adapters.json", cache_is_empty=disk.cached == 0, has_peers=bool(settings.peer_listen)
        )
        self.rates = Rates(self.offloader, groups.chain.block_size, clock)
        self._rates_file = folder and folder / "rates.json"
        if self._rates_file and disk.cached:
            self.rates.restore(self._rates_file)
        self._passed_over = {Tier.HOST: 0, Tier.DISK: 0}
        self._closing = threading.Event()
        self._ticker = threading.Thread(target=self._keep_ticking, name="kvatlas-rates", daemon=True)
        self._ticker.start()

    def close(self) -> None:
        self._closing.set()
        self._ticker.join(CLOSING_SECONDS)
        self.adapters.close()
        self.offloader.close()

    def note_passed_over(self, longest: Hit, taken: Hit | None) -> None:
        """Counts the blocks that a request computes because that is quicker than loading them."""
        for tier in self._passed_over:
            if (blocks := longest.blocks_in(tier) - (taken.blocks_in(tier) if taken else 0)) > 0:
                self._passed_over[tier] += blocks
                self.rates.note_passed_over(tier)

    def statistics(self) -> dict[tuple[str, str], float]:
        """The value of each statistic, by its tier and its name. Fetches are by their outcome in place of a tier."""
        values: dict[tuple[str, str], float] = {
            (source, "tokens_per_second"): round(rate)
            for source, rate in self.rates.tokens_per_second().items()
            if rate
        }
        for tier, passed_over in self._passed_over.items():
            statistics, name = self.offloader.stats(tier), tier.name.lower()
            if statistics.capacity:
                values |= {(name, field): getattr(statistics, field) for field in (*LEVELS, *TOTALS)}
                values[name, "passed_over"] = passed_over
        if self.settings.peer_listen:
            fetches, *totals = self.offloader.peer_stats()
            values |= {(outcome, "fetches"): count for outcome, count in fetches.items()}
            values |= {("peer", name): total for name, total in zip(PEER_TOTALS, totals, strict=True)}
        return values

    def warn_of_small_tiers(self, device_blocks: int) -> None:
        """A tier holds the most recent blocks, as do those above it, so only what it holds beyond them counts."""
        above, name_above = device_blocks, "the GPU's cache"
        for name, blocks in (("host", self.host_blocks), ("disk", self.disk_blocks)):
            if 0 < blocks <= above:
                self.log.warning(
                    "kvatlas: the %s tier holds %d blocks and %s holds %d, so it will mostly repeat what is there; "
                    "make %s_cache_gb more than %.1f times as large",
                    *(name, blocks, name_above, above, name, above / blocks),
                )
            elif blocks:
                above, name_above = blocks, f"the {name} tier"

    def _keep_ticking(self) -> None:
        """This has a thread of its own because an idle engine takes no steps, and because it writes a file."""
        ticks, closing = 0, False
        while not closing:
            self.rates.measure_new_disk()
            self.offloader.set_rates(**self.rates.tokens_per_second())
            closing, ticks = self._closing.wait(TICK_SECONDS), ticks + 1
            if self._rates_file and (closing or ticks % TICKS_BETWEEN_SAVES == 0):
                self.rates.save(self._rates_file)


def _window_for_routers(group: CacheGroup) -> int | None:
    """Routers follow windows, and states as windows of 0 tokens. They take any other group to be complete."""
    return {"window": group.span, "state": 0}.get(group.kind)
