"""The block manager, and the Worker that owns its host and disk tiers."""

from __future__ import annotations

import math
import operator
import time
from collections.abc import Iterable

from kvatlas import _core
from kvatlas._blocks import Block, BlockList
from kvatlas._core import Tier
from kvatlas._memory import KvCache, Memory
from kvatlas._types import Integers

# A blocking call returns to the interpreter this often, so that Ctrl-C works.
_WAIT_SLICE_S = 0.1
# An asynchronous call polls instead of holding a thread. The pause between its attempts doubles within these bounds.
_FIRST_PAUSE_S, _LAST_PAUSE_S = 0.0005, 0.008


class Worker(_core.Worker):
    """Owns the host and disk tiers behind a KvCache, and copies blocks between the three.

    With tensor parallelism, each tensor-parallel rank has its own Worker.
    """

    def __init__(
        self,
        cache: KvCache,
        tiers: _core.TierOptions | None = None,
        *,
        rank: int = 0,
        ranks: int = 1,
        leader: str = "",
        group: str = "",
    ) -> None:
        """Allocates the tiers.

        With tensor parallelism, `leader` is the address of the Leader that orders the copies. Otherwise leave it empty,
        and pass this Worker to a BlockManager in the same process.
        """
        if not isinstance(cache, KvCache):
            raise TypeError(f"a Worker takes a KvCache, not {type(cache).__name__}; see KvCache.from_tensors")
        super().__init__(cache._memory.blocks, tiers or _core.TierOptions(), rank, ranks, leader, group)
        self._device = cache._memory
        self._set_compute_stream(self._device.stream)

    def set_compute_stream(self, stream: int) -> None:
        """Sets the CUDA stream whose kernels use the cache. Copies and DLPack exports wait for its work."""
        self._set_compute_stream(stream)
        self._device.stream = stream


class BlockManager:
    """Keeps track of which KV block holds which tokens, in GPU memory, host memory and on disk.

    It finds cached prefixes, evicts blocks, and announces every change to the routers. It is thread-safe.
    """

    def __init__(
        self,
        tiers: Worker | _core.Leader,
        *,
        block_size: int,
        disk_filter: bool = True,
        events: _core.EventSink | None = None,
    ) -> None:
        """Changes are announced to `events`, or else to the broker in KVATLAS_NATS if that variable is set.

        With `disk_filter`, a block is written to disk on its second use, and otherwise on its first.
        """
        if not isinstance(tiers, Worker | _core.Leader):
            raise TypeError(f"a BlockManager takes a Worker or a Leader, not {type(tiers).__name__}")
        if isinstance(tiers, Worker) and tiers._device.block_size not in (None, block_size):
            raise ValueError(f"block_size is {block_size}, but that of the KvCache is {tiers._device.block_size}")
        self._manager = _core.Manager(tiers, block_size, tiers.capacity(Tier.DEVICE), disk_filter, events)
        self._memories: dict[Tier, Memory] = {}
        if isinstance(tiers, Worker):
            self._memories[Tier.DEVICE] = tiers._device
            if host := tiers._host():
                self._memories[Tier.HOST] = Memory(host)

    def open(
        self, prompt: Integers, *, lora_name: str | None = None, cache_salt: str | None = None, priority: int = 0
    ) -> _core.Slot:
        """Starts a request. Blocks of higher priority are evicted later and offloaded sooner."""
        return self._manager.open(prompt, lora_name, cache_salt, priority)

    def allocate(self, tier: Tier, count: int, timeout: float | None = None) -> BlockList:
        """Waits for `count` blocks of the device or host tier, evicting as needed. Raises TimeoutError."""
        deadline = self._start_allocation(tier, count, timeout)
        while True:
            wait = max(min(deadline - time.monotonic(), _WAIT_SLICE_S), 0)
            if (blocks := self._try_allocate(tier, count, wait, deadline)) is not None:
                return blocks

    async def allocate_async(self, tier: Tier, count: int, timeout: float | None = None) -> BlockList:
        """Like allocate(), for asyncio. A call that is cancelled leaves no block allocated."""
        import asyncio  # slow to import, and already loaded wherever this runs

        deadline = self._start_allocation(tier, count, timeout)
        pause = _FIRST_PAUSE_S
        while (blocks := self._try_allocate(tier, count, 0, deadline)) is None:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LAST_PAUSE_S)
        return blocks

    def register(self, blocks: Iterable[Block], local_hashes: Integers, parent: Block | None = None) -> None:
        """Caches and announces full blocks, as consecutive blocks of a prompt that continue from `parent`.

        If a block's tokens are already cached, its handle switches to the cached block. Drop any tensors that were made
        from the handle before this call.
        """
        if isinstance(blocks, Block):
            raise TypeError("register takes a sequence of Blocks, not one Block; write [block]")
        chain, hashes = list(blocks), [operator.index(local_hash) for local_hash in local_hashes]
        for block in chain if parent is None else [parent, *chain]:
            if not isinstance(block, Block):
                raise TypeError(f"register takes Blocks from allocate() or match(), not {type(block).__name__}")
            if block._manager is not self._manager:
                raise ValueError("a block belongs to another manager")
        if len(chain) != len(hashes):
            raise ValueError(f"there are {len(chain)} blocks for {len(hashes)} local hashes")
        for block, local_hash in zip(chain, hashes, strict=True):
            self._manager.register(block._handle, parent._handle if parent else None, local_hash, 0)
            parent = block

    def match(self, local_hashes: Integers, tier: Tier = Tier.DEVICE) -> BlockList:
        """Returns the blocks of the longest prefix of a prompt that `tier` holds. The disk tier is not allowed."""
        self._check_in_reach(tier)
        return self._blocks(tier, self._manager.match(local_hashes, tier))

    @property
    def peer_address(self) -> str:
        """What another manager passes to fetch() to get this one's blocks. It is empty without `peer_listen`."""
        return self._manager.peer_address()

    def fetch(self, local_hashes: Integers, source: str, timeout: float = 10) -> None:
        """Starts copying a prefix from the manager whose peer_address is `source`, as a router's order would.

        A slot for that prefix waits for the blocks, for at most `timeout` seconds from now.
        """
        if not self.peer_address:
            raise ValueError("this manager has no peers; give its TierOptions a peer_listen")
        self._manager.fetch(local_hashes, [source], timeout)

    def reset(self) -> None:
        """Empties every tier. Call it when the model's weights change."""
        self._manager.reset()

    def drain(self, timeout: float = 60) -> bool:
        """Waits until no transfer is queued or running. Returns False if the timeout passes first."""
        deadline = time.monotonic() + timeout
        while not self._manager.drain(min(timeout, _WAIT_SLICE_S)):
            timeout = deadline - time.monotonic()
            if timeout <= 0:
                return False
        return True

    def stats(self, tier: Tier) -> _core.TierStats:
        return self._manager.stats(tier)

    def metrics(self) -> str:
        """Returns every tier's statistics in Prometheus's text format."""
        return self._manager.metrics()

    def close(self) -> None:
        """Lets queued offloads finish. Blocks, slots and tensors stay safe to use."""
        self._manager.close()

    def __enter__(self) -> BlockManager:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_in_reach(self, tier: Tier) -> None:
        if not isinstance(tier, Tier):
            raise TypeError(f"tier must be a kvatlas.Tier, not {tier!r}")
        if tier not in self._memories:
            raise ValueError(f"this process holds no memory for the {tier.name.lower()} tier")

    def _start_allocation(self, tier: Tier, count: int, timeout: float | None) -> float:
        self._check_in_reach(tier)
        capacity = self._memories[tier].blocks.blocks
        if not 0 <= count <= capacity:
            raise ValueError(f"cannot allocate {count} blocks: the {tier.name.lower()} tier has {capacity}")
        if timeout is not None and not timeout >= 0:
            raise ValueError(f"a timeout must be 0 or more seconds, not {timeout}")
        return math.inf if timeout is None else time.monotonic() + timeout

    def _try_allocate(self, tier: Tier, count: int, wait: float, deadline: float) -> BlockList | None:
        if (handles := self._manager.allocate(tier, count, wait)) is not None:
            return self._blocks(tier, handles)
        if time.monotonic() >= deadline:
            available = self.stats(tier).available
            raise TimeoutError(
                f"{count} {tier.name.lower()} blocks were asked for, but only {available} are not in use"
            )
        return None

    def _blocks(self, tier: Tier, handles: list[_core.BlockHandle]) -> BlockList:
        return BlockList(Block(self._manager, tier, handle, self._memories[tier]) for handle in handles)
