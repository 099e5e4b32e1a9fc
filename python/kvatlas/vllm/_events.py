"""Passes KV events between vLLM and kvatlas.

vLLM's events for the GPU go to the kvatlas publisher. The events of the host and disk tiers go to vLLM's ZMQ stream.
"""

from typing import Any

import msgspec
from vllm.distributed.kv_events import MEDIUM_GPU, AllBlocksCleared

from kvatlas._core import Offloader
from kvatlas.vllm._tier_events import TierEvents
from kvatlas.vllm._tracked import Tracked


class EventRelay:
    def __init__(self, offloader: Offloader, tier_events: TierEvents | None) -> None:
        """`tier_events` is None if vLLM's ZMQ stream is switched off."""
        self._offloader = offloader
        self._tier_events = tier_events
        self._encoder = msgspec.msgpack.Encoder()
        self._pool: Any = None
        self._queue: list[Any] = []
        self._read = 0

    def follow(self, pool: Any) -> None:
        self._pool = pool
        if self._offloader.publishes:
            pool.enable_kv_cache_events = True

    def note_lookup(self, request: Any, local_hit_tokens: int) -> None:
        """Skips the Stored event that vLLM repeats for a hit in the "full" report mode, since it is not a new copy."""
        if request.kv_cache_report_mode == "full" and local_hit_tokens and self._tier_events is not None:
            self.read_device_events(skip_last=True)

    def note_store(self, tracked: Tracked, first: int, end: int) -> None:
        if self._tier_events is not None:
            self._tier_events.describe(tracked, first, end)

    def read_device_events(self, skip_last: bool = False) -> None:
        """Reads the new events in the queue of vLLM's block pool, and leaves them there for vLLM.

        vLLM drains the queue by replacing it with a new list, so the rest of the old list is read first.
        """
        if self._pool is None:
            return
        events = self._queue[self._read :]
        if self._queue is not self._pool.kv_event_queue:
            self._queue = self._pool.kv_event_queue
            events += self._queue
        self._read = len(self._queue)
        if skip_last:
            events = events[:-1]
        # vLLM's scheduler appends the connectors' events to the list that it drained, so keep only the GPU's.
        events = [event for event in events if getattr(event, "medium", MEDIUM_GPU) == MEDIUM_GPU]
        if events and self._offloader.publishes:
            self._offloader.publish_device_events(self._encoder.encode([0.0, events]))
        if self._tier_events is not None and any(isinstance(event, AllBlocksCleared) for event in events):
            self._tier_events.subscribers_forgot()

    def take(self) -> list[Any]:
        self.read_device_events()
        return self._tier_events.translate(self._offloader.take_events()) if self._tier_events is not None else []

    def more_to_come(self) -> bool:
        """Whether events are waiting for vLLM's stream. vLLM sends them only during a step, so it must keep going."""
        self.read_device_events()
        return self._tier_events is not None and self._offloader.events_pending
