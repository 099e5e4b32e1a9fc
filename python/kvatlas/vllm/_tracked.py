"""The state that the scheduler side keeps for each request, and for its pending loads and stores."""

from array import array
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from kvatlas._core import OffloadSlot
from kvatlas.vllm._identity import digest


class Tracked:
    """One vLLM request, with its slot in the lower tiers and the sequence hashes of its blocks."""

    def __init__(self, request: Any, slot: OffloadSlot, block_size: int, adapter_key: int | None) -> None:
        self.request = request
        self.slot = slot
        self.hashes: list[int] = []
        self.local_hit_blocks = 0
        self.stored_blocks = 0
        self.matched_disk_blocks = 0
        self._block_size = block_size
        self._adapter_key = adapter_key
        self._next_image = 0

    def settled_blocks(self) -> int:
        """Counts the whole blocks before the last token. Only that token may still change, and it must be computed."""
        return max(int(self.request.num_tokens) - 1, 0) // self._block_size

    def hash_up_to(self, blocks: int) -> None:
        first, request, size = len(self.hashes), self.request, self._block_size
        if blocks <= first:
            return
        keys: dict[int, list[int]] = {}
        if request.mm_features or request.prompt_embeds is not None:
            for block in range(first, blocks):
                found, self._next_image = generate_block_hash_extra_keys(
                    request, block * size, (block + 1) * size, self._next_image
                )
                keys[block - first] = [digest(key) for key in found or () if key[0] not in ("lora", "cache_salt")]
        if first == 0 and self._adapter_key is not None:
            keys.setdefault(0, []).append(self._adapter_key)
        lora_name = request.lora_request.lora_name if request.lora_request else None
        tokens = array("I", request.all_token_ids[first * size : blocks * size])
        self.hashes += self.slot.append(tokens, lora_name, request.cache_salt, keys)


@dataclass
class Load:
    """A copy from the lower tiers into GPU blocks that vLLM has allocated for a request."""

    tracked: Tracked
    block_ids: list[int]
    after_step: int
    """The load starts once every tensor-parallel rank has launched this step, which may still touch the blocks."""
    started: bool = False


@dataclass
class Store:
    """Blocks that a step is about to fill. They are offloaded once that step has been launched."""

    tracked: Tracked
    block_ids: list[int]
    """The request's GPU blocks, starting with its first."""
    step: int
