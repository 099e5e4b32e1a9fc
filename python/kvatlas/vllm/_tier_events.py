"""Puts the events of the host and disk tiers into vLLM's format, with its block hashes, tokens and extra keys."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys, maybe_convert_block_hash, to_event_extra_keys

from kvatlas._core import Tier
from kvatlas._offload.announcements import Announcer
from kvatlas._offload.groups import CacheGroups
from kvatlas._offload.requests import Tracked
from kvatlas.vllm._request import VllmRequest

MEDIA = {Tier.HOST: MEDIUM_CPU, Tier.DISK: MEDIUM_STORAGE}
MAX_DESCRIBED_TOKENS = 1 << 21


class Name(NamedTuple):
    group: int
    hash: int | bytes


class Details(NamedTuple):
    """The rest of a BlockStored event. Blocks of groups other than the chain's are announced by name alone."""

    parent: int | bytes | None = None
    tokens: bytes = b""
    lora: tuple[int, str] | None = None
    extra_keys: tuple[Any, ...] | None = None


class RatesEvent(BlockRemoved, tag="BlockRemoved"):  # type: ignore[misc, call-arg]
    """A removal of nothing, which only kvatlas's routers read any further."""

    kvatlas_rates: dict[str, float] | None = None


class TierEvents:
    def __init__(self, groups: CacheGroups, kinds: Sequence[tuple[str, int | None]]) -> None:
        """`kinds` has vLLM's name for the kind of each group, and its window."""
        self._chain, self._kinds = groups.chain, kinds
        self._groups = {group.index: group for group in groups.all}
        self.announcer = Announcer[Name, Details](max(MAX_DESCRIBED_TOKENS // groups.chain.block_size, 1))

    def describe(self, tracked: Tracked, blocks: range, others: Sequence[tuple[int, int]]) -> None:
        request = cast(VllmRequest, tracked.request)
        for block in blocks:
            if request.hash_at((block + 1) * self._chain.block_size) is not None:
                self.announcer.describe(tracked.hashes[block], partial(self._describe_block, request, block))
        for group, end in others:
            if self._groups[group].kind != "full" and request.hash_at(end) is not None:
                self.announcer.describe(tracked.slot.hash_of(group, end), partial(_describe_other, request, group, end))

    def translate(self, changes: list[tuple[str, Tier, list[int]]]) -> list[Any]:
        events: list[Any] = []
        for tier, name, details in self.announcer.translate(changes):
            last = events[-1] if events else None
            goes_on = last is not None and (last.medium, last.group_idx) == (MEDIA[tier], name.group)
            if details is None:
                if not (goes_on and isinstance(last, BlockRemoved)):
                    events.append(BlockRemoved(block_hashes=[], medium=MEDIA[tier], group_idx=name.group))
            else:
                in_chain = name.group == self._chain.index
                if not (
                    goes_on and isinstance(last, BlockStored) and in_chain and last.block_hashes[-1] == details.parent
                ):
                    events.append(self._empty_store(tier, name.group, details))
                if in_chain:
                    events[-1].token_ids.extend(array("I", details.tokens))
                    events[-1].extra_keys.extend(to_event_extra_keys([details.extra_keys]))
            events[-1].block_hashes.append(name.hash)
        return events

    def _describe_block(self, request: VllmRequest, block: int) -> tuple[Name, Details]:
        start, end = block * self._chain.block_size, (block + 1) * self._chain.block_size
        lora = request.vllm.lora_request
        return Name(self._chain.index, maybe_convert_block_hash(request.hash_at(end))), Details(
            maybe_convert_block_hash(request.hash_at(start)) if block else None,
            array("I", request.tokens(start, end)).tobytes(),
            lora and (lora.adapter_id, lora.name),
            generate_block_hash_extra_keys(request.vllm, start, end, 0)[0],
        )

    def _empty_store(self, tier: Tier, group: int, details: Details) -> Any:
        lora_id, lora_name = details.lora or (None, None)
        return BlockStored(
            block_hashes=[],
            parent_block_hash=details.parent,
            token_ids=[],
            block_size=self._groups[group].block_size,
            lora_id=lora_id,
            medium=MEDIA[tier],
            lora_name=lora_name,
            extra_keys=[] if group == self._chain.index else None,
            group_idx=group,
            kv_cache_spec_kind=self._kinds[group][0],
            kv_cache_spec_sliding_window=self._kinds[group][1],
        )


def _describe_other(request: VllmRequest, group: int, end: int) -> tuple[Name, Details]:
    return Name(group, maybe_convert_block_hash(request.hash_at(end))), Details()
