"""What a connector says about each of its engine's requests, and what the Scheduler keeps for one."""

from array import array
from collections.abc import Iterable, Sequence
from typing import Protocol

from kvatlas._core import OffloadSlot
from kvatlas._offload.adapters import Identity, Key
from kvatlas._offload.groups import CacheGroup
from kvatlas._offload.hits import Hit


class EngineRequest(Protocol):
    """A view of the engine's own request, which changes as the engine works on it."""

    priority: int
    """Blocks of a higher priority are evicted later."""
    adapter: tuple[str, str] | None
    """The name and the path of its LoRA adapter."""
    cache_salt: str | None

    def token_count(self) -> int:
        """The tokens of its prompt and of its output so far."""

    def computed_tokens(self) -> int:
        """The tokens that were loaded, found on the device, or scheduled in earlier steps."""

    def tokens(self, start: int, end: int) -> Sequence[int]: ...

    def extra_keys(self, first: int, end: int, block_size: int) -> dict[int, list[int]]:
        """Hashes of whatever else decides these blocks' KV, such as images, by the block's position after `first`."""

    def block_ids(self, group: CacheGroup, blocks: range) -> list[int]:
        """A part of its block table."""

    def cached_blocks(self, group: CacheGroup, blocks: range) -> Iterable[tuple[int, int]]:
        """Those of these blocks that the engine itself could reuse once the step being scheduled has run, each as its
        position and its id. The request may have finished. It is asked only about groups other than the chain's."""


class Tracked:
    """One request, with its slot in the lower tiers and the sequence hashes of its blocks."""

    def __init__(self, request: EngineRequest, slot: OffloadSlot, block_size: int, adapter_key: Key | None) -> None:
        self.request = request
        self.slot = slot
        self.hashes: list[int] = []
        self.adapter_key = adapter_key
        self.key_deadline: float | None = None
        self.bypasses_tiers = False
        """Nothing is loaded or stored for it."""

        self.hit: Hit | None = None
        """What its last lookup offered."""
        self.passed_over: Hit | None = None
        """A longer hit that its last lookup found too slow to load."""
        self.loads_by_layer = False
        self.resumed_at = 0
        """The tokens that it did not have to compute when it was last admitted."""

        self.stored_blocks = 0
        self.searched_tokens: int | None = None
        """How far the other groups' blocks have been looked for since it was admitted."""
        self.loaded_others: list[tuple[int, int, int]] = []
        self._block_size = block_size

    def settled_blocks(self) -> int:
        """Counts the whole blocks before the last token. Only that token may still change, and it must be computed."""
        return max(self.request.token_count() - 1, 0) // self._block_size

    def hash_up_to(self, blocks: int) -> None:
        """The adapter's key must be known by now."""
        first, request, size = len(self.hashes), self.request, self._block_size
        if blocks <= first:
            return
        keys = request.extra_keys(first, blocks, size)
        adapter = self.adapter_key.result(0) if self.adapter_key else Identity(None, "")
        if first == 0 and adapter.extra_key is not None:
            keys.setdefault(0, []).append(adapter.extra_key)
        tokens = array("I", request.tokens(first * size, blocks * size))
        self.hashes += self.slot.append(
            tokens, request.adapter[0] if request.adapter else None, request.cache_salt, keys, adapter.weights
        )
