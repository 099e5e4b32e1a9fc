"""Loads hits into the blocks that the engine has allocated, and reads ahead for requests that are still waiting."""

from dataclasses import dataclass

from kvatlas._core import Tier
from kvatlas._offload.groups import CacheGroups
from kvatlas._offload.hits import Holdings
from kvatlas._offload.messages import Outcomes
from kvatlas._offload.requests import Tracked

MAX_EXAMINED_PER_STEP = 8


@dataclass
class Load:
    tracked: Tracked
    block_ids: list[int]
    """The device blocks: first the chain's, and then those of `others`."""
    others: list[tuple[int, int]]
    after_step: int
    """The load starts once every tensor-parallel rank has launched this step, which may still touch the blocks."""
    started: bool = False


class Loads:
    """The loads that run in the background, while their requests wait and the engine serves others."""

    def __init__(self, fails_whole_requests: bool) -> None:
        self._fails_whole_requests = fails_whole_requests
        self._loads: dict[str, Load] = {}
        self._refused: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._loads or self._refused)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._loads

    def add(self, request_id: str, load: Load) -> None:
        self._loads[request_id] = load

    def refuse(self, request_id: str) -> None:
        """Reports a load as failed without trying it."""
        self._refused.add(request_id)

    def launched(self, step: int) -> None:
        for load in self._loads.values():
            if not load.started and load.after_step <= step:
                load.started = True
                load.tracked.slot.load(load.block_ids)

    def collect(self) -> Outcomes | None:
        """Reports each finished load once, even for an aborted request, whose blocks the engine keeps until then."""
        if not self:
            return None
        outcomes = Outcomes(set(self._refused), self._refused)
        self._refused = set()
        for request_id, load in list(self._loads.items()):
            if not load.started or load.tracked.slot.loading:
                continue
            del self._loads[request_id]
            outcomes.loaded_requests.add(request_id)
            failed = load.block_ids[load.tracked.slot.wait() :]
            if not failed:
                ids = load.block_ids[len(load.block_ids) - len(load.others) :]
                load.tracked.loaded_others = [(*other, block) for other, block in zip(load.others, ids, strict=True)]
            elif self._fails_whole_requests:
                outcomes.failed_requests.add(request_id)
            else:
                outcomes.failed_blocks.update(failed)
        return outcomes if outcomes.loaded_requests else None


class ReadAhead:
    """Brings waiting requests' blocks from the disk to the host tier, in order of arrival.

    They may take a quarter of the host tier, so that a long queue does not evict what was read for its head.
    """

    def __init__(self, groups: CacheGroups, host_blocks: int) -> None:
        self._groups = groups
        self._room = self._budget = host_blocks // 4
        self._unread: dict[str, Tracked] = {}
        self._reserved: dict[str, int] = {}

    def add(self, request_id: str, tracked: Tracked) -> None:
        if self._budget > 0:
            self._unread[request_id] = tracked

    def remove(self, request_id: str) -> None:
        self._unread.pop(request_id, None)
        self._room += self._reserved.pop(request_id, 0)

    def advance(self) -> None:
        for _ in range(min(len(self._unread), MAX_EXAMINED_PER_STEP)):
            request_id, tracked = next(iter(self._unread.items()))
            key = tracked.adapter_key
            if self._room < self._budget // 2 or (key is not None and not key.done() and not tracked.bypasses_tiers):
                return
            del self._unread[request_id]
            if not tracked.bypasses_tiers and (key is None or key.exception() is None):
                self._read(request_id, tracked)

    def _read(self, request_id: str, tracked: Tracked) -> None:
        size = self._groups.chain.block_size
        tracked.hash_up_to(tracked.settled_blocks())
        holdings = Holdings(tracked.slot, self._groups, 0, len(tracked.hashes) * size)
        hit = holdings.longest()
        while hit is not None and (excess := hit.blocks_in(Tier.DISK) - self._room) > 0:
            hit = holdings.longest(hit.end - excess * size)
        if hit is not None and (blocks := hit.blocks_in(Tier.DISK)):
            tracked.slot.read_ahead(hit.end // size, hit.others)
            self._reserved[request_id] = blocks
            self._room -= blocks
