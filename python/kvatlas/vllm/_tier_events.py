"""Translates the events of the host and disk tiers into vLLM's format, with its block hashes, tokens and extra keys.

The tiers do not store those values, so they can come only from a request. A block that an earlier run left on disk is
therefore not announced until a request uses it.
"""

from array import array
from collections import OrderedDict
from typing import Any, NamedTuple

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys

from kvatlas._core import Tier
from kvatlas.vllm._tracked import Tracked

MEDIA = {Tier.HOST: MEDIUM_CPU, Tier.DISK: MEDIUM_STORAGE}
MAX_DESCRIBED_TOKENS = 1 << 21

Name = int | bytes


class Description(NamedTuple):
    """What vLLM's BlockStored event needs to know about one block."""

    name: Name
    parent: Name | None
    tokens: bytes
    lora: tuple[int, str] | None
    extra_keys: tuple[Any, ...] | None


class TierEvents:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._described: OrderedDict[int, Description] = OrderedDict()
        # For each tier, maps each block's sequence hash to the name it was announced under, or to None if it was not.
        self._held: dict[Tier, dict[int, Name | None]] = {tier: {} for tier in MEDIA}
        # The names of the held blocks that were announced before a reset, and not since.
        self._in_doubt: dict[tuple[Tier, int], Name] = {}
        self._due: list[tuple[Tier, int]] = []

    def describe(self, tracked: Tracked, first: int, end: int) -> None:
        """Saves the descriptions of blocks that are about to be offloaded, so that they can be announced later."""
        request, size = tracked.request, self._block_size
        lora = request.lora_request and (request.lora_request.adapter_id, request.lora_request.name)
        parent = maybe_convert_block_hash(request.block_hashes[first - 1]) if first else None
        next_image = 0
        for block in range(first, min(end, len(request.block_hashes))):
            ours, name = tracked.hashes[block], maybe_convert_block_hash(request.block_hashes[block])
            if ours not in self._described:
                start = block * size
                keys, next_image = generate_block_hash_extra_keys(request, start, start + size, next_image)
                tokens = array("I", request.all_token_ids[start : start + size]).tobytes()
                self._described[ours] = Description(name, parent, tokens, lora, keys)
            self._described.move_to_end(ours)
            self._due += [(tier, ours) for tier, held in self._held.items() if held.get(ours, name) is None]
            parent = name
        while len(self._described) * size > MAX_DESCRIBED_TOKENS:
            self._described.popitem(last=False)

    def subscribers_forgot(self) -> None:
        """Marks every block as not announced.

        vLLM's AllBlocksCleared makes some subscribers forget all tiers, although the host and disk tiers keep their
        blocks. Others keep them. So a block is removed before it is announced again, which is right for both.
        """
        for tier, held in self._held.items():
            self._in_doubt |= {(tier, ours): name for ours, name in held.items() if name is not None}
        self._held = {tier: dict.fromkeys(held) for tier, held in self._held.items()}

    def translate(self, changes: list[tuple[str, Tier, list[int]]]) -> list[Any]:
        events: list[Any] = []
        for tier, ours in sorted(self._due, key=lambda due: due[0].value):
            self._announce(tier, ours, events)
        self._due.clear()
        for kind, tier, hashes in changes:
            held = self._held[tier]
            if kind == "stored":
                for ours in hashes:
                    held[ours] = None
                    self._announce(tier, ours, events)
                continue
            leaving = list(held) if kind == "cleared" else hashes
            gone = [self._in_doubt.pop((tier, ours), held.pop(ours, None)) for ours in leaving]
            if names := [name for name in gone if name is not None]:
                events.append(BlockRemoved(block_hashes=names, medium=MEDIA[tier], group_idx=0))
        return events

    def _announce(self, tier: Tier, ours: int, events: list[Any]) -> None:
        block = self._described.get(ours)
        if block is None or self._held[tier].get(ours, block.name) is not None:
            return
        self._held[tier][ours] = block.name
        if self._in_doubt.pop((tier, ours), None) is not None:
            events.append(BlockRemoved(block_hashes=[block.name], medium=MEDIA[tier], group_idx=0))
        last = events[-1] if events else None
        if not (isinstance(last, BlockStored) and (last.medium, last.block_hashes[-1]) == (MEDIA[tier], block.parent)):
            lora_id, lora_name = block.lora or (None, None)
            last = BlockStored([], block.parent, [], self._block_size, lora_id, MEDIA[tier], lora_name, [], group_idx=0)
            events.append(last)
        last.block_hashes.append(block.name)
        last.token_ids.extend(array("I", block.tokens))
        last.extra_keys.extend(to_event_extra_keys([block.extra_keys]))
