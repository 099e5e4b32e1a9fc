"""The half of a connector that runs in the engine's scheduler. It decides what to load and store.

The engine calls it from one thread. For each step: lookup(), handed_out() and admit() as it schedules, then
build_step(), and step_returned() once the ranks have answered. A later step may be scheduled before that.

No call touches the file system for a request. Three things wait, each with a deadline: a lookup for its adapter's key
(KEY_WAIT_SECONDS), a step for copies that still read blocks that it will overwrite (a second, or the transfer timeout
for a write straight to disk), and a reset for the ranks (the transfer timeout). Only with `offers_only_host` does a
lookup also wait for the disk and for peers (the transfer timeout).
"""

import concurrent.futures
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kvatlas._core import HostLoan, Tier
from kvatlas._offload.hits import Hit, Holdings
from kvatlas._offload.loads import Load, Loads, ReadAhead
from kvatlas._offload.messages import Launched, Step
from kvatlas._offload.rates import StepTimer
from kvatlas._offload.requests import EngineRequest, Tracked
from kvatlas._offload.stores import StoreListener, Stores
from kvatlas._offload.tiers import Tiers

MAX_PRIORITY = 2**31 - 1
KEY_WAIT_SECONDS = 0.002
KEY_DEADLINE_SECONDS = 2.0
MAX_DECODE_TOKENS = 16  # A request with more tokens in a step is in its prefill.


class Offer(NamedTuple):
    tokens: int = 0
    in_background: bool = False
    """If not, the request runs in this very step, and each layer waits for its own blocks."""


class Scheduler:
    def __init__(
        self,
        tiers: Tiers,
        device_blocks: int,
        *,
        loads_by_layer: bool = False,
        zeroes_new_blocks: bool = False,
        offers_only_host: bool = False,
        listener: StoreListener | None = None,
    ) -> None:
        """`loads_by_layer` says that the engine can take an offer that is not in the background. `zeroes_new_blocks`
        says that a step may clear the blocks that were allocated in it. `offers_only_host` is for an engine that can
        neither ask again later nor survive a failed load: a lookup then brings its hit to the host tier, which checks
        it, and every load belongs to its step."""
        tiers.warn_of_small_tiers(device_blocks)
        self._tiers, self._offloader, self._groups = tiers, tiers.offloader, tiers.groups
        self._block_size = self._groups.chain.block_size
        self._loads_by_layer = loads_by_layer and not self._groups.others
        self._zeroes_new_blocks, self._offers_only_host = zeroes_new_blocks, offers_only_host

        self._stores = Stores(self._offloader, self._groups, device_blocks, listener)
        self._loads = Loads(fails_whole_requests=tiers.fails_whole_requests)
        self._read_ahead = ReadAhead(self._groups, tiers.host_blocks if tiers.disk_blocks else 0)
        self._timer = StepTimer(tiers.rates)

        self._requests: dict[str, Tracked] = {}
        self._opened_before_reset: set[str] = set()
        self._looked_up: dict[str, Tracked] = {}
        self._leaving: list[Tracked] = []
        self._step = Step(1)  # the one that is being scheduled
        self._launched_step = 0
        self._loans: dict[int, list[HostLoan]] = {}
        self._running = 0
        self._warned_of_adapters = False

    @property
    def is_idle(self) -> bool:
        return not self._requests

    @property
    def needs_steps(self) -> bool:
        """Whether the engine must go on stepping even without requests, to hear that loads have ended."""
        return bool(self._loads)

    def add(self, request_id: str, request: EngineRequest) -> None:
        if request_id in self._requests:
            return
        slot = self._offloader.open(max(-MAX_PRIORITY, min(MAX_PRIORITY, request.priority)))
        key = self._tiers.adapters.key(*request.adapter) if request.adapter else None
        tracked = self._requests[request_id] = Tracked(request, slot, self._block_size, key)
        self._read_ahead.add(request_id, tracked)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._requests

    def lookup(self, request_id: str, device_tokens: int) -> Offer | None:
        """What the lower tiers add to a hit on the device, or None to be asked again. It is pinned for this step."""
        tracked = self._requests[request_id]
        if request_id in self._opened_before_reset:
            # The request is starting over after a reset, so the blocks that it computes from now on may be stored.
            self._forget(request_id)
            self.add(request_id, tracked.request)
            tracked = self._requests[request_id]
        if not self._knows_adapter(tracked):
            return None
        tracked.resumed_at, tracked.loaded_others = device_tokens, []
        tracked.hit = tracked.passed_over = None
        self._looked_up[request_id] = tracked
        if tracked.bypasses_tiers:
            return Offer()

        tracked.hash_up_to(tracked.settled_blocks())
        if tracked.slot.fetching:
            if not self._offers_only_host:
                return None
            tracked.slot.wait_for_arrivals(self._tiers.settings.transfer_timeout_s)
        holdings = Holdings(tracked.slot, self._groups, device_tokens, tracked.settled_blocks() * self._block_size)
        longest = holdings.longest()
        if longest is None:
            return Offer()
        hit = longest if self._tiers.settings.always_load else holdings.quickest(longest, self._tiers.rates)
        if hit is None or hit.end < longest.end:
            tracked.passed_over = longest
        if hit is not None and self._offers_only_host and hit.blocks_in(Tier.DISK):
            hit = self._bring_to_host(tracked, hit)
        disk_blocks = None if hit is None else self._pin(tracked, hit)
        if hit is None or disk_blocks is None or (disk_blocks and self._offers_only_host):
            return Offer()
        tracked.hit = hit
        # Other requests keep the GPU busy during a background load, and a step must not keep them waiting.
        is_alone = self._loads_by_layer and len(self._requests) == 1
        tracked.loads_by_layer = self._offers_only_host or (is_alone and disk_blocks == 0)
        return Offer(hit.end - hit.start, in_background=not tracked.loads_by_layer)

    def disk_tokens(self, request_id: str) -> int:
        """How many tokens of the request's last offer come from the disk."""
        hit = self._requests[request_id].hit
        chain = hit.tiers[: len(hit.tiers) - len(hit.others)] if hit else b""
        return chain.count(Tier.DISK.value) * self._block_size

    def handed_out(self, block_ids: Sequence[int]) -> None:
        """Call it for every device block that the engine allocates, whatever for."""
        self._stores.handed_out(block_ids, self._step.number)

    def give_back(self, block_ids: Sequence[int]) -> None:
        """For an engine that does not report every allocation: returns once these blocks may be freed."""
        self.handed_out(block_ids)
        self._stores.reclaim()

    def admit(self, request_id: str, tokens: int) -> None:
        """The request has its blocks, and takes this many of the tokens that it was offered."""
        tracked = self._requests[request_id]
        tracked.stored_blocks, tracked.searched_tokens = 0, None
        self._read_ahead.remove(request_id)
        if tracked.passed_over is not None:
            self._tiers.note_passed_over(tracked.passed_over, tracked.hit)
            tracked.passed_over = None
        if tokens > 0:
            assert tracked.hit is not None, "the engine took tokens that were not offered"
            self._load(request_id, tracked, tracked.hit, tokens)

    def build_step(self, scheduled: Mapping[str, int], preempted: Iterable[str] = ()) -> Step:
        """`scheduled` has the number of tokens that each request computes in this step."""
        step, size = self._step, self._block_size
        self._stores.reclaim()
        for request_id, tracked in self._looked_up.items():
            if request_id not in self._loads:
                tracked.slot.match(0, 0)
        self._looked_up.clear()
        for request_id in preempted:
            if request_id in self._requests and request_id not in self._loads:
                self._requests[request_id].slot.release()
                self._leaving.append(self._requests[request_id])
        for tracked in self._leaving:
            self._stores.plan_last(tracked, step.number)
        self._leaving.clear()

        chunks = []
        for request_id, tokens in scheduled.items():
            tracked = self._requests[request_id]
            start = tracked.request.computed_tokens()
            if (start + tokens) // size > tracked.stored_blocks and not tracked.bypasses_tiers:
                self._stores.plan(tracked, start + tokens, step.number)
            if tokens > MAX_DECODE_TOKENS:
                chunks.append((start, tokens))
        if chunks and step.layer_load is None:
            self._timer.scheduled(step.number, chunks, sum(scheduled.values()))

        self._read_ahead.advance()
        step.outcomes = self._loads.collect()
        self._step = Step(step.number + 1)
        self._running = len(scheduled)
        self._report_load()
        return step

    def step_returned(self, launched: Launched | None, invalid_blocks: set[int]) -> None:
        """`invalid_blocks` are those that any connector has failed to load."""
        self._stores.discard(invalid_blocks)
        if launched is None:
            return
        self._launched_step = max(self._launched_step, launched.step)
        self._timer.returned(launched.step)
        for step in [step for step in self._loans if step <= launched.step]:
            blocks = sum(len(loan.blocks) for loan in self._loans.pop(step))
            self._tiers.rates.note_load(Tier.HOST, blocks, launched.load_seconds)
        self._loads.launched(self._launched_step)
        self._stores.launched(self._launched_step)

    def finish(self, request_id: str) -> None:
        """Forgets the request. Its slot releases its blocks once the request's last load or store has ended."""
        if self._groups.others and request_id in self._requests:
            self._leaving.append(self._requests[request_id])
        self._forget(request_id)
        self._report_load()

    def reset(self) -> None:
        """Empties the lower tiers. Raises RuntimeError if the disk could not be cleared."""
        self._stores.clear()
        self._opened_before_reset = set(self._requests)
        self._offloader.reset()
        self._tiers.adapters.forget()

    def _knows_adapter(self, tracked: Tracked) -> bool:
        """False while the adapter's files are being examined. If that fails or takes long, the request goes without."""
        key, now = tracked.adapter_key, self._tiers.rates.clock()
        if key is None or tracked.bypasses_tiers:
            return True
        if tracked.key_deadline is None:
            tracked.key_deadline = now + KEY_DEADLINE_SECONDS
            concurrent.futures.wait([key], KEY_WAIT_SECONDS)
        if not key.done() and now < tracked.key_deadline:
            return False
        if problem := key.exception() if key.done() else f"they gave no answer in {KEY_DEADLINE_SECONDS:g} s":
            tracked.bypasses_tiers = True
            self._tiers.log.log(
                logging.DEBUG if self._warned_of_adapters else logging.WARNING,
                "kvatlas cannot examine the files of adapter %s, so a request goes without the lower tiers: %s",
                tracked.request.adapter,
                problem,
            )
            self._warned_of_adapters = True
        return True

    def _bring_to_host(self, tracked: Tracked, hit: Hit) -> Hit | None:
        """Returns the part of the hit that arrived."""
        tracked.slot.read_ahead(hit.end // self._block_size, hit.others)
        tracked.slot.wait_for_arrivals(self._tiers.settings.transfer_timeout_s)
        return Holdings(tracked.slot, self._groups, hit.start, hit.end).before_disk()

    def _pin(self, tracked: Tracked, hit: Hit) -> int | None:
        """Returns how many of the hit's blocks are on disk, or None if one has been evicted since it was located."""
        found = tracked.slot.match(hit.start // self._block_size, hit.end // self._block_size, hit.others)
        return found.disk_blocks if found.host_blocks + found.disk_blocks == len(hit.tiers) else None

    def _load(self, request_id: str, tracked: Tracked, hit: Hit, tokens: int) -> None:
        groups, end = self._groups, hit.start + tokens
        if groups.others and end != hit.end:
            # The windows and states that were pinned are of no use at another length, and it would be cut again.
            tracked.bypasses_tiers = True
            self._loads.refuse(request_id)
            return
        tracked.resumed_at = end
        chain = range(hit.start // self._block_size, -(-end // self._block_size))
        block_ids = tracked.request.block_ids(groups.chain, chain)
        for group in groups.others:
            block_ids += tracked.request.block_ids(group, group.needed(hit.start, end))
        self._stores.reclaim()
        if tracked.loads_by_layer:
            loan = tracked.slot.lend(block_ids)
            self._loans.setdefault(self._step.number, []).append(loan)
            sources, targets = self._step.layer_load or ([], [])
            self._step.layer_load = sources + loan.blocks, targets + block_ids
            return
        after_step = self._step.number - (0 if self._zeroes_new_blocks else 1)
        self._loads.add(request_id, Load(tracked, block_ids, hit.others, after_step))
        self._loads.launched(self._launched_step)

    def _forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._opened_before_reset.discard(request_id)
        self._read_ahead.remove(request_id)

    def _report_load(self) -> None:
        running = min(self._running, len(self._requests))
        self._offloader.set_load(running, len(self._requests) - running)
