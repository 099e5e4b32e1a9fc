"""The part of the connector that runs in vLLM's scheduler. It decides what each tier holds, and orders every copy.

It never keeps vLLM's blocks allocated. A block is offloaded once every tensor-parallel rank has launched the step that
filled it. When vLLM reuses a block, this side first waits for any copy that is still reading it. vLLM can therefore
free a request's blocks as soon as the request finishes, is aborted or is preempted, without waiting for the connector.
"""

from collections import deque
from typing import Any

from kvatlas._core import Offloader
from kvatlas.vllm._adapters import AdapterKeys
from kvatlas.vllm._events import EventRelay
from kvatlas.vllm._messages import Launched, Step
from kvatlas.vllm._tracked import Load, Store, Tracked

MAX_PRIORITY = 2**31 - 1


class SchedulerSide:
    def __init__(
        self, config: Any, kv_cache_config: Any, offloader: Offloader, adapters: AdapterKeys, events: EventRelay
    ) -> None:
        self._offloader = offloader
        self._adapters = adapters
        self._events = events
        self._block_size: int = kv_cache_config.kv_cache_groups[0].block_size
        self._zeroes_blocks: bool = kv_cache_config.needs_kv_cache_zeroing
        self._by_priority = config.scheduler_config.policy == "priority"

        self._requests: dict[str, Tracked] = {}
        self._opened_before_reset: set[str] = set()
        self._looked_up: list[Tracked] = []
        self._loads: dict[str, Load] = {}
        self._stores: deque[Store] = deque()
        self._step = 1  # the step that is being scheduled
        self._launched_step = 0
        self._handed_out_in_step = [0] * kv_cache_config.num_blocks
        self._running = 0

    def track(self, request: Any) -> Tracked:
        tracked = self._requests.get(request.request_id)
        if tracked is None:
            priority = max(-MAX_PRIORITY, min(MAX_PRIORITY, -request.priority)) if self._by_priority else 0
            adapter_key = self._adapters.key(request.lora_request) if request.lora_request else None
            tracked = Tracked(request, self._offloader.open(priority), self._block_size, adapter_key)
            self._requests[request.request_id] = tracked
        return tracked

    def match(self, request: Any, local_hit_tokens: int) -> int:
        """Returns how many more tokens the lower tiers can supply. Their blocks are pinned until this step ends."""
        if request.request_id in self._opened_before_reset:
            # The request is starting over after a reset, so the blocks that it computes from now on may be stored.
            self._forget(request.request_id)
        self._events.note_lookup(request, local_hit_tokens)
        tracked = self.track(request)
        tracked.local_hit_blocks = local_hit_tokens // self._block_size
        tracked.hash_up_to(tracked.settled_blocks())
        hit = tracked.slot.match(tracked.local_hit_blocks, len(tracked.hashes))
        tracked.matched_disk_blocks = hit.disk_blocks
        self._looked_up.append(tracked)
        return hit.tokens

    def disk_tokens(self, request: Any) -> int:
        return self.track(request).matched_disk_blocks * self._block_size

    def admit(self, request: Any, block_ids: list[int], external_tokens: int) -> None:
        tracked = self.track(request)
        tracked.stored_blocks = 0
        new_blocks = block_ids[tracked.local_hit_blocks :]
        self._hand_out(new_blocks)
        if external_tokens > 0:
            after_step = self._step if self._zeroes_blocks else self._step - 1
            wanted = new_blocks[: -(-external_tokens // self._block_size)]
            self._loads[request.request_id] = Load(tracked, wanted, after_step)
            self._start_loads()

    def build_step(self, output: Any) -> Step:
        cached = output.scheduled_cached_reqs
        self._hand_out([block for groups in cached.new_block_ids if groups for block in groups[0]])
        for tracked in self._looked_up:
            if tracked.request.request_id not in self._loads:
                tracked.slot.match(0, 0)
        self._looked_up.clear()
        for request_id in output.preempted_req_ids or ():
            if request_id in self._requests and request_id not in self._loads:
                self._requests[request_id].slot.release()

        for request_id, tokens in output.num_scheduled_tokens.items():
            tracked = self._requests[request_id]
            filled = (tracked.request.num_computed_tokens + tokens) // self._block_size
            if filled > tracked.stored_blocks:
                (block_ids,) = output.kv_connector_block_state.get_block_ids(request_id)
                self._stores.append(Store(tracked, block_ids[:filled], self._step))

        step = Step(self._step)
        self._step += 1
        self._collect_loads(step)
        self._running = len(output.num_scheduled_tokens)
        self._report_load()
        return step

    def step_returned(self, launched: Launched | None, invalid_blocks: set[int]) -> None:
        if invalid_blocks:
            # Another connector's load failed while a step was using its blocks, so that step's KV must not be stored.
            self._stores = deque(store for store in self._stores if invalid_blocks.isdisjoint(store.block_ids))
        if launched is None:
            return
        self._launched_step = max(self._launched_step, launched.step)
        self._start_loads()
        while self._stores and self._stores[0].step <= self._launched_step:
            self._store(self._stores.popleft())

    def finish(self, request: Any) -> None:
        """Forgets the request. Its slot releases its blocks once the request's last load or store has ended."""
        self._forget(request.request_id)
        self._report_load()

    def reset(self) -> None:
        self._stores.clear()
        self._opened_before_reset = set(self._requests)
        self._offloader.reset()
        self._adapters.forget()

    def has_loads(self) -> bool:
        return bool(self._loads)

    def _forget(self, request_id: str) -> None:
        self._requests.pop(request_id, None)
        self._opened_before_reset.discard(request_id)

    def _report_load(self) -> None:
        running = min(self._running, len(self._requests))
        self._offloader.set_load(running, len(self._requests) - running)

    def _hand_out(self, block_ids: list[int]) -> None:
        for block in block_ids:
            self._handed_out_in_step[block] = self._step
        if block_ids:
            self._offloader.reclaim(block_ids)

    def _start_loads(self) -> None:
        for load in self._loads.values():
            if not load.started and load.after_step <= self._launched_step:
                load.started = True
                load.tracked.slot.load(load.block_ids)

    def _collect_loads(self, step: Step) -> None:
        """Reports each finished load once, even for an aborted request, whose blocks vLLM keeps until that report."""
        for request_id, load in list(self._loads.items()):
            if load.started and not load.tracked.slot.loading:
                step.loaded_requests.add(request_id)
                step.failed_blocks.update(load.block_ids[load.tracked.slot.wait() :])
                del self._loads[request_id]

    def _store(self, store: Store) -> None:
        tracked = store.tracked
        first = tracked.stored_blocks
        # A block that looks full may hold the KV of rejected draft tokens, so store only the settled blocks.
        end = min(len(store.block_ids), tracked.settled_blocks())
        end = next((i for i in range(first, end) if self._handed_out_in_step[store.block_ids[i]] > store.step), end)
        if end <= first:
            return
        tracked.hash_up_to(end)
        self._events.note_store(tracked, first, end)
        tracked.slot.store(first, store.block_ids[first:end])
        tracked.stored_blocks = end
