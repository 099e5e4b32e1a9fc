"""Finds the hits that the lower tiers could supply, and chooses the one that saves the most time."""

from dataclasses import dataclass

from kvatlas._core import OffloadSlot, Tier
from kvatlas._offload.groups import CacheGroups
from kvatlas._offload.rates import Rates

MISSING, DISK = 0, Tier.DISK.value
# Smaller differences are lost in the error of the rates. The longer hit then wins, since it leaves the GPU free.
NEGLIGIBLE_SECONDS = 0.002


@dataclass(frozen=True)
class Hit:
    """What must be loaded to take a request from `start` tokens to `end`."""

    start: int
    end: int
    others: list[tuple[int, int]]
    """The blocks of groups other than the chain's, each as its group and the tokens up to its end."""
    tiers: bytes
    """The tier of each block: first the chain's, and then the others."""

    def blocks_in(self, tier: Tier) -> int:
        return self.tiers.count(tier.value)


class Holdings:
    """Which of a request's blocks after `start` tokens were in which tier at one moment. It pins nothing."""

    def __init__(self, slot: OffloadSlot, groups: CacheGroups, start: int, limit: int) -> None:
        self._groups, self._start = groups, start
        size = groups.chain.block_size
        self._chain = slot.locate(start // size, limit // size)
        self._end = start + len(self._chain) * size
        self._others = [
            slot.locate_group(group.index, group.block_size, start // group.block_size, self._end // group.block_size)
            for group in groups.others
        ]

    def longest(self, limit: int | None = None) -> Hit | None:
        """The longest hit for which every group has what it needs."""
        unit = self._groups.unit
        end = (self._end if limit is None else min(self._end, limit)) // unit * unit
        while end > self._start:
            gap = self._last_gap(end)
            if gap is None:
                return self._hit(end)
            end = gap // unit * unit
        return None

    def before_disk(self) -> Hit | None:
        """The longest hit that ends before the chain's first block on disk."""
        return self.longest(self._start + len(self._chain.partition(bytes([DISK]))[0]) * self._groups.chain.block_size)

    def quickest(self, longest: Hit, rates: Rates) -> Hit | None:
        """The part of the longest hit with which the request starts soonest, or None if computing it all is quicker."""
        best, most = None, -NEGLIGIBLE_SECONDS
        # A later token costs more to compute and no more to load, so it never pays to stop within a run of one tier.
        for hit in filter(None, (self.before_disk(), longest)):
            computing = rates.compute_seconds(hit.start, hit.end)
            if computing is None:
                return longest
            saved = computing - sum(rates.load_seconds(tier, hit.blocks_in(tier)) for tier in (Tier.HOST, Tier.DISK))
            if saved > most:
                best, most = hit, max(saved, 0) - NEGLIGIBLE_SECONDS
        return best

    def _needed_tiers(self, end: int) -> list[tuple[range, bytes]]:
        found = []
        for group, tiers in zip(self._groups.others, self._others, strict=True):
            blocks, first = group.needed(self._start, end), self._start // group.block_size
            found.append((blocks, tiers[blocks.start - first : blocks.stop - first]))
        return found

    def _last_gap(self, end: int) -> int | None:
        """If a hit of `end` tokens lacks a block, returns where that begins. No hit can end between there and `end`."""
        for group, (blocks, tiers) in zip(self._groups.others, self._needed_tiers(end), strict=True):
            if (gap := tiers.find(MISSING)) >= 0:
                return blocks[gap] * group.block_size
        return None

    def _hit(self, end: int) -> Hit:
        others: list[tuple[int, int]] = []
        tiers = self._chain[: (end - self._start) // self._groups.chain.block_size]
        for group, (blocks, own) in zip(self._groups.others, self._needed_tiers(end), strict=True):
            others += [(group.index, (block + 1) * group.block_size) for block in blocks]
            tiers += own
        return Hit(self._start, end, others, tiers)
