"""Shows one of vLLM's requests to the shared Scheduler, as an EngineRequest."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from kvatlas._offload.groups import CacheGroup
from kvatlas._offload.identity import digest


class VllmRequest:
    def __init__(self, request: Any, cache_manager: Any, by_priority: bool) -> None:
        self.vllm = request
        self._manager = cache_manager
        self.priority: int = -request.priority if by_priority else 0
        lora = request.lora_request
        self.adapter: tuple[str, str] | None = (lora.lora_name, lora.lora_path) if lora else None
        self.cache_salt: str | None = request.cache_salt

    def token_count(self) -> int:
        return self.vllm.num_tokens  # type: ignore[no-any-return]

    def computed_tokens(self) -> int:
        return self.vllm.num_computed_tokens  # type: ignore[no-any-return]

    def tokens(self, start: int, end: int) -> Sequence[int]:
        return self.vllm.all_token_ids[start:end]  # type: ignore[no-any-return]

    def extra_keys(self, first: int, end: int, block_size: int) -> dict[int, list[int]]:
        keys, next_image = {}, 0
        if self.vllm.mm_features or self.vllm.prompt_embeds is not None:
            for block in range(first, end):
                start = block * block_size
                found, next_image = generate_block_hash_extra_keys(self.vllm, start, start + block_size, next_image)
                keys[block - first] = [digest(key) for key in found or () if key[0] not in ("lora", "cache_salt")]
        return keys

    def block_ids(self, group: CacheGroup, blocks: range) -> list[int]:
        table = self._manager.get_blocks(self.vllm.request_id).blocks[group.index][blocks.start : blocks.stop]
        if len(table) != len(blocks) or any(block.is_null for block in table):
            raise RuntimeError(f"kvatlas expected vLLM to have allocated {blocks} of the blocks of {group}")
        return [block.block_id for block in table]

    def cached_blocks(self, group: CacheGroup, blocks: range) -> Iterator[tuple[int, int]]:
        """Asks the prefix cache and not the block table. vLLM keeps only the windows and states at which a later
        request is likely to resume, some of them outside the table, and a running state is overwritten at every
        step."""
        pool, group_ids = self._manager.block_pool, [group.index]
        for position in blocks:
            name = self.hash_at((position + 1) * group.block_size)
            if name is not None and (found := pool.get_cached_block(name, group_ids)):
                yield position, found[0].block_id

    def hash_at(self, tokens: int) -> Any:
        """vLLM's own hash of the first `tokens` tokens, or None if it has not made that yet."""
        count, hashes = tokens // self._manager.block_pool.hash_block_size, self.vllm.block_hashes
        return hashes[count - 1] if 0 < count <= len(hashes) else None
