"""Passes KV events between vLLM and kvatlas.

vLLM's events for the GPU go to the kvatlas publisher. The events of the host and disk tiers go to vLLM's ZMQ stream.
"""

import math
from typing import Any

import msgspec
from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_GPU, AllBlocksCleared, BlockStored

from kvatlas._offload.tiers import Tiers
from kvatlas.vllm._tier_events import RatesEvent, TierEvents

SECONDS_BETWEEN_RATES = 5.0


class EventRelay:
    def __init__(self, tiers: Tiers, cache_manager: Any, own_stream: bool) -> None:
        """`own_stream` says whether vLLM's ZMQ stream is switched on."""
        self._tiers, self._offloader = tiers, tiers.offloader
        self._kinds = cache_manager.kv_cache_event_metadata
        self.tier_events = TierEvents(tiers.groups, self._kinds) if own_stream else None
        self._publishes = self._offloader.publishes
        self._encoder = msgspec.msgpack.Encoder()
        self._pool = cache_manager.block_pool
        self._pool.enable_kv_cache_events |= self._publishes
        self._queue: list[Any] = []
        self._read = 0
        self._rates_due = -math.inf

    def note_lookup(self, request: Any, local_hit_tokens: int) -> None:
        """Skips the Stored events that vLLM repeats for a hit in the "full" report mode, which are not new copies."""
        if request.kv_cache_report_mode == "full" and local_hit_tokens and self.tier_events is not None:
            self.read_device_events(skip_last=len(self._tiers.groups.all))

    def read_device_events(self, skip_last: int = 0) -> None:
        """Reads the new events in the queue of vLLM's block pool, and leaves them there for vLLM.

        vLLM drains the queue by replacing it with a new list, so the rest of the old list is read first.
        """
        events = self._queue[self._read :]
        if self._queue is not self._pool.kv_event_queue:
            self._queue = self._pool.kv_event_queue
            events += self._queue
        self._read = len(self._queue)
        if len(events) <= skip_last:
            return
        del events[len(events) - skip_last :]
        # vLLM's scheduler appends the connectors' events to the list that it drained, so keep only the GPU's.
        events = [event for event in events if getattr(event, "medium", MEDIUM_GPU) == MEDIUM_GPU]
        if events and self._publishes:
            for event in events:
                # vLLM fills these in only as it drains the queue.
                if isinstance(event, BlockStored) and event.group_idx is not None:
                    event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window = self._kinds[event.group_idx]
            self._offloader.publish_device_events(self._encoder.encode([0.0, events]))
        if self.tier_events is not None and any(isinstance(event, AllBlocksCleared) for event in events):
            self.tier_events.announcer.subscribers_forgot()

    def take(self) -> list[Any]:
        self.read_device_events()
        if self.tier_events is None:
            return []
        events = self.tier_events.translate(self._offloader.take_events())
        if (now := self._tiers.rates.clock()) >= self._rates_due:
            self._rates_due = now + SECONDS_BETWEEN_RATES
            if any((rates := self._tiers.rates.tokens_per_second()).values()):
                events.append(RatesEvent(block_hashes=[], medium=MEDIUM_CPU, kvatlas_rates=rates))
        return events

    def more_to_come(self) -> bool:
        """Whether events are waiting for vLLM's stream. vLLM sends them only during a step, so it must keep going."""
        self.read_device_events()
        return self.tier_events is not None and (bool(self._pool.kv_event_queue) or self._offloader.events_pending)
