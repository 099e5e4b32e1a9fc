"""Shows one of TensorRT-LLM's requests to the shared Scheduler, as an EngineRequest."""

from collections.abc import Iterable, Sequence
from typing import Any

from kvatlas._offload.groups import CacheGroup

# Each of these changes a request's KV in a way that its tokens do not show.
HIDDEN_INPUTS = ("lora_task_id", "multimodal_hashes", "py_multimodal_data", "prompt_vocab_size")


def is_plain_text(request: Any) -> bool:
    return all(getattr(request, name, None) in (None, [], {}) for name in HIDDEN_INPUTS)


class TrtllmRequest:
    """The engine may pass a copy of its request to a lookup, so this keeps its own tokens and block table."""

    priority = 0
    adapter: tuple[str, str] | None = None

    def __init__(self, tokens: list[int], salt: object) -> None:
        self.cache_salt = None if salt is None else str(salt)
        self.all_tokens = tokens
        self.table: list[int] = []
        self.position = 0
        self.offered_tokens = 0
        """What the last lookup pinned, from `first_block` on."""
        self.first_block = 0
        self.admitted: Any = None
        """The engine's own request, from its allocation until its first step."""

    def token_count(self) -> int:
        return len(self.all_tokens)

    def computed_tokens(self) -> int:
        return self.position

    def tokens(self, start: int, end: int) -> Sequence[int]:
        return self.all_tokens[start:end]

    def extra_keys(self, first: int, end: int, block_size: int) -> dict[int, list[int]]:
        return {}

    def block_ids(self, group: CacheGroup, blocks: range) -> list[int]:
        return self.table[blocks.start : blocks.stop]

    def cached_blocks(self, group: CacheGroup, blocks: range) -> Iterable[tuple[int, int]]:
        return ()
