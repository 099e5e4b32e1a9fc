"""Offloads blocks once the step that fills them has been launched.

It never keeps the engine's blocks allocated. When the engine reuses a block, any copy that still reads it is waited for
or given up. So the engine can free a request's blocks as soon as it finishes, is aborted or is preempted.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvatlas._core import Offloader
from kvatlas._offload.groups import CacheGroups
from kvatlas._offload.requests import Tracked

# Hears of blocks before they are offloaded: some of the chain's, and others as their group and the tokens to their end.
StoreListener = Callable[[Tracked, range, Sequence[tuple[int, int]]], None]


@dataclass
class Store:
    tracked: Tracked
    step: int
    first: int
    block_ids: list[int]
    """The device blocks of the chain, from its block `first` on."""
    others: list[tuple[int, int, int]]
    """Blocks of the other groups: the group, the tokens up to the block's end, and the device block."""


class Stores:
    def __init__(
        self, offloader: Offloader, groups: CacheGroups, device_blocks: int, listener: StoreListener | None
    ) -> None:
        self._offloader, self._groups, self._listener = offloader, groups, listener
        self._queue: deque[Store] = deque()
        self._handed_out_in_step = [0] * device_blocks
        self._to_reclaim: list[int] = []

    def handed_out(self, block_ids: Sequence[int], step: int) -> None:
        for block in block_ids:
            self._handed_out_in_step[block] = step
        self._to_reclaim += block_ids

    def reclaim(self) -> None:
        """Returns once the blocks that were handed out may be overwritten."""
        if self._to_reclaim:
            self._offloader.reclaim(self._to_reclaim)
            self._to_reclaim = []

    def plan(self, tracked: Tracked, filled_tokens: int, step: int) -> None:
        """Notes the blocks that this step fills, and those of the request's hit if it has just been admitted."""
        chain = self._groups.chain
        blocks = range(tracked.stored_blocks, filled_tokens // chain.block_size)
        block_ids = tracked.request.block_ids(chain, blocks)
        self._queue.append(Store(tracked, step, blocks.start, block_ids, self._find_others(tracked, filled_tokens)))

    def plan_last(self, tracked: Tracked, step: int) -> None:
        """An engine may cache a recurrent state only as it frees the request, and the next turn resumes from there."""
        if self._groups.others and tracked.searched_tokens is not None:
            self._queue.append(Store(tracked, step, 0, [], self._find_others(tracked, tracked.searched_tokens)))

    def launched(self, step: int) -> None:
        while self._queue and self._queue[0].step <= step:
            self._start(self._queue.popleft())

    def discard(self, invalid_blocks: set[int]) -> None:
        """A load failed while a step was using its blocks, so what that step computed must not be stored."""
        if invalid_blocks:
            self._queue = deque(store for store in self._queue if invalid_blocks.isdisjoint(store.block_ids))

    def clear(self) -> None:
        self._queue.clear()

    def _find_others(self, tracked: Tracked, filled_tokens: int) -> list[tuple[int, int, int]]:
        others, tracked.loaded_others = tracked.loaded_others, []
        for group in self._groups.others:
            if tracked.searched_tokens is None:
                first = group.needed(0, tracked.resumed_at).start
            else:
                # An engine may cache a block some steps after it was filled.
                first = max(tracked.searched_tokens - 2 * self._groups.unit, 0) // group.block_size
            found = tracked.request.cached_blocks(group, range(first, filled_tokens // group.block_size))
            others += [(group.index, (position + 1) * group.block_size, block) for position, block in found]
        tracked.searched_tokens = filled_tokens
        return others

    def _start(self, store: Store) -> None:
        tracked, handed_out = store.tracked, self._handed_out_in_step
        first = tracked.stored_blocks
        # A block that looks full may hold the KV of rejected draft tokens, so store only the settled blocks.
        ids = (
            store.block_ids[first - store.first : tracked.settled_blocks() - store.first]
            if first >= store.first
            else []
        )
        ids = ids[: next((i for i, block in enumerate(ids) if handed_out[block] > store.step), len(ids))]
        end = first + len(ids)
        limit = end * self._groups.chain.block_size
        others = [other for other in store.others if other[1] <= limit and handed_out[other[2]] <= store.step]
        if not (ids or others):
            return
        tracked.hash_up_to(end)
        names = [(group, tokens) for group, tokens, _ in others]
        if self._listener is not None:
            self._listener(tracked, range(first, end), names)
        if ids:
            tracked.slot.store(first, ids)
            tracked.stored_blocks = end
        if others:
            tracked.slot.store_others(names, [block for _, _, block in others])
