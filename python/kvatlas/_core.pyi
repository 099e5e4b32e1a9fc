import enum
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsIndex

from typing_extensions import Self

import kvatlas._types

version: str = "0.1.0"

def local_hashes(
    tokens: kvatlas._types.Integers, block_size: int, lora_name: str | None = None, cache_salt: str | None = None
) -> list[int]:
    """The hash of each whole block's own tokens."""

def sequence_hashes(
    tokens: kvatlas._types.Integers, block_size: int, lora_name: str | None = None, cache_salt: str | None = None
) -> list[int]:
    """The hash of each whole block together with every block before it."""

class Tier(enum.Enum):
    DEVICE = 0

    HOST = 1

    DISK = 2

class EventSink:
    """
    Receives the changes of one cache, in the order in which they happened.
    """

    def stored_tokens(
        self,
        tokens: kvatlas._types.Integers,
        parent: SupportsIndex | None = None,
        *,
        tier: Tier = Tier.DEVICE,
        lora_name: str | None = None,
        cache_salt: str | None = None,
    ) -> list[int]:
        """
        Announces the whole blocks of `tokens`, which follow the block named `parent`. Returns their names.
        """

    def stored(
        self,
        names: kvatlas._types.Integers,
        local_hashes: kvatlas._types.Integers,
        parent: SupportsIndex | None = None,
        *,
        tier: Tier = Tier.DEVICE,
    ) -> None:
        """Announces one chain of blocks under the engine's own 64-bit names."""

    def stored_by_name(self, names: kvatlas._types.Integers, *, tier: Tier) -> None:
        """Says that blocks which another tier holds have entered `tier`."""

    def stored_resume_point(self, name: SupportsIndex, *, tier: Tier = Tier.DEVICE) -> int:
        """
        Says that a hybrid model can continue from the end of this block. Returns a name for removed().
        """

    def removed(self, names: kvatlas._types.Integers, *, tier: Tier = Tier.DEVICE) -> None:
        """Says that blocks have left `tier`."""

    def cleared(self) -> None:
        """Says that every tier is empty."""

class NatsOptions:
    """How to reach a NATS server or cluster."""

    def __init__(
        self,
        url: str,
        *,
        namespace: str = "default",
        token: str = "",
        user: str = "",
        password: str = "",
        credentials_file: str = "",
        tls_ca_file: str = "",
        tls_cert_file: str = "",
        tls_key_file: str = "",
    ) -> None: ...

class PublisherStats:
    @property
    def connected(self) -> bool: ...
    @property
    def messages_sent(self) -> int: ...
    @property
    def messages_dropped(self) -> int: ...
    @property
    def snapshots_served(self) -> int: ...
    @property
    def blocks(self) -> int: ...
    @property
    def orphan_blocks(self) -> int: ...
    def __repr__(self) -> str: ...

class Publisher(EventSink):
    """Announces one cache's blocks on NATS, without waiting for it."""

    def __init__(
        self,
        nats: str | NatsOptions | None = None,
        *,
        block_size: int,
        model: str | None = None,
        worker: str | None = None,
        routing_group: str | None = None,
        dp_rank: int | None = None,
        url: str | None = None,
        device_blocks: int = 0,
        host_blocks: int = 0,
        disk_blocks: int = 0,
        count_copies: bool = False,
        needs_resume_points: bool = False,
    ) -> None:
        """
        An argument that is None comes from its KVATLAS_* environment variable.
        """

    def set_load(self, running_requests: int, waiting_requests: int) -> None:
        """Goes out with the next heartbeat."""

    def set_rates(self, *, prefill: float = 0.0, host: float = 0.0, disk: float = 0.0) -> None:
        """
        Announces how many tokens a second the worker computes, and loads from each lower tier; 0 if unknown.
        """

    def flush(self, timeout: float = 10.0) -> bool:
        """
        Waits until the broker has every earlier event. False if it had not in time.
        """

    def stats(self) -> PublisherStats: ...
    def close(self) -> None:
        """Sends what is queued and a goodbye, once no BlockManager uses it."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class Match:
    """A source's longest unbroken prefix of a prompt."""

    @property
    def worker(self) -> str: ...
    @property
    def dp_rank(self) -> int: ...
    @property
    def url(self) -> str:
        """Where its requests go; empty if it has not said."""

    @property
    def state(self) -> str:
        """exact, recovering, partial or trimmed."""

    @property
    def device(self) -> int:
        """The tokens on the device."""

    @property
    def host(self) -> int:
        """The same, continued through host memory."""

    @property
    def disk(self) -> int:
        """The same, continued through host memory or disk."""

    def __repr__(self) -> str: ...

class Index:
    """Which sources hold which prefixes. Every method is thread-safe."""

    def __init__(self, nats: str | NatsOptions | None = None) -> None:
        """
        With a broker, it finds the publishers there and keeps in step with them.
        """

    def match(
        self,
        model: str,
        tokens: kvatlas._types.Integers,
        *,
        lora_name: str | None = None,
        cache_salt: str | None = None,
        routing_group: str = "default",
    ) -> list[Match]:
        """
        Every source that holds at least the first block, the longest prefix first.
        """

    def match_hashes(
        self, model: str, local_hashes: kvatlas._types.Integers, *, routing_group: str = "default"
    ) -> list[Match]:
        """The same, from local hashes."""

    def add_source(
        self,
        model: str,
        worker: str,
        *,
        block_size: int,
        dp_rank: int = 0,
        routing_group: str = "default",
        url: str = "",
        count_copies: bool = False,
        needs_resume_points: bool = False,
    ) -> EventSink:
        """
        Adds an empty source for the caller to feed, in place of any that had the same name.
        """

    def remove_source(self, model: str, worker: str, *, dp_rank: int = 0, routing_group: str = "default") -> bool:
        """Drops a source and its blocks. False if there was none."""

    @property
    def ready(self) -> bool:
        """
        False until it has caught up with the publishers that were there when it connected.
        """

    def close(self) -> None:
        """Disconnects from the broker."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class BlockMemory:
    @staticmethod
    def allocate(
        blocks: int, layers: int, outer: int, tokens: int, inner: int, dtype_code: int, bits: int, device: int | None
    ) -> BlockMemory: ...
    @staticmethod
    def borrow(layers: Iterable[object], blocks: int, block_axis: int) -> BlockMemory: ...
    def view(self, block: int | None, layer: int | None, writable: bool, owner: object) -> object: ...
    @property
    def blocks(self) -> int: ...
    @property
    def layers(self) -> int: ...
    @property
    def block_bytes(self) -> int: ...
    @property
    def gpu(self) -> int | None: ...

def order_streams(first: int, second: int, device: int) -> None: ...
def why_no_gpu() -> str:
    """Empty if a GPU can be used, and otherwise the reason."""

class TierOptions:
    """
    The sizes of the host and disk tiers, what their bytes mean, and how peers reach them.
    """

    def __init__(
        self,
        *,
        host_blocks: int | None = None,
        host_gb: float | None = None,
        disk_blocks: int | None = None,
        disk_gb: float | None = None,
        disk_dir: str | os.PathLike[str] | None = None,
        direct_io: bool | None = None,
        model: str | None = None,
        revision: str | None = None,
        format: str = "",
        peer_listen: str | None = None,
        fleet_key: str | None = None,
        peer_tls: bool | None = None,
        nixl_library: str | os.PathLike[str] | None = None,
    ) -> None:
        """
        An argument that is None comes from its KVATLAS_* environment variable.
        """

class TierStorage:
    """The bytes behind a block manager's tiers."""

    def capacity(self, tier: Tier) -> int:
        """The blocks that a tier can hold; 0 if it is absent."""

    def close(self) -> None:
        """
        Lets go of the tiers. A BlockManager that uses them keeps them until it is closed.
        """

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class Worker(TierStorage):
    def __init__(
        self, cache: BlockMemory, tiers: TierOptions, rank: int, ranks: int, leader: str, group: str
    ) -> None: ...
    def _set_compute_stream(self, stream: int) -> None: ...
    def _host(self) -> BlockMemory | None: ...

class Leader(TierStorage):
    """The tiers of a tensor-parallel group, with a Worker in each rank."""

    def __init__(
        self, address: str, *, ranks: int, group: str = "", start_timeout: float = 600.0, timeout: float = 30.0
    ) -> None:
        """Listens at ipc://PATH or tcp://HOST:PORT, and waits for the workers."""

class CacheHit:
    """
    A cached prefix: blocks on the device, continued from host memory or disk.
    """

    @property
    def device_blocks(self) -> int: ...
    @property
    def host_blocks(self) -> int: ...
    @property
    def disk_blocks(self) -> int: ...
    @property
    def tokens(self) -> int: ...
    def __repr__(self) -> str: ...

class Slot:
    """One request's blocks."""

    def match(self) -> CacheHit:
        """
        Takes the longest cached prefix. Its blocks in lower tiers start loading.
        """

    def wait(self) -> CacheHit:
        """
        Waits for the loads, and returns the hit: shorter if one of them failed.
        """

    def allocate(self, tokens: int) -> bool:
        """
        Makes room for the first `tokens` tokens. False, with nothing changed, if too many blocks are in use.
        """

    def append(self, tokens: kvatlas._types.Integers) -> None:
        """Adds generated tokens."""

    def commit(self, tokens: int) -> None:
        """
        Says that the first `tokens` tokens are computed, which caches their whole blocks. Read block_ids anew.
        """

    def preempt(self) -> None:
        """Gives the blocks back and keeps the tokens."""

    @property
    def loading(self) -> bool:
        """Whether wait() would have to wait."""

    @property
    def block_ids(self) -> list[int]:
        """The device blocks, in order."""

    @property
    def hashes(self) -> list[int]:
        """The sequence hash of each whole block."""

    @property
    def token_count(self) -> int:
        """The prompt's tokens and the appended ones."""

    def close(self) -> None:
        """Gives the blocks back. They stay cached until their room is needed."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

class TierStats:
    """Counts of blocks: the first four as they are now, the rest totals."""

    @property
    def capacity(self) -> int: ...
    @property
    def free(self) -> int: ...
    @property
    def cached(self) -> int: ...
    @property
    def available(self) -> int: ...
    @property
    def stored(self) -> int: ...
    @property
    def evicted(self) -> int: ...
    @property
    def hits(self) -> int: ...
    @property
    def offloaded(self) -> int: ...
    @property
    def offloads_dropped(self) -> int: ...
    @property
    def onboarded(self) -> int: ...
    @property
    def failed(self) -> int: ...
    def __repr__(self) -> str: ...

class BlockHandle:
    @property
    def id(self) -> int: ...
    @property
    def hash(self) -> int | None: ...

class Manager:
    def __init__(
        self, tiers: TierStorage, block_size: int, device_blocks: int, disk_filter: bool, events: EventSink | None
    ) -> None: ...
    def open(
        self, prompt: kvatlas._types.Integers, lora_name: str | None, cache_salt: str | None, priority: int
    ) -> Slot: ...
    def allocate(self, tier: Tier, count: int, timeout: float) -> list[BlockHandle] | None: ...
    def register(
        self, block: BlockHandle, parent: BlockHandle | None, local_hash: SupportsIndex, priority: int
    ) -> None: ...
    def match(self, local_hashes: kvatlas._types.Integers, tier: Tier) -> list[BlockHandle]: ...
    def drain(self, timeout: float) -> bool: ...
    def peer_address(self) -> str: ...
    def fetch(self, local_hashes: kvatlas._types.Integers, sources: Sequence[str], timeout: float) -> None: ...
    def reset(self) -> None: ...
    def stats(self, tier: Tier) -> TierStats: ...
    def metrics(self) -> str: ...
    def close(self) -> None: ...

class HostLoan:
    """
    Blocks of the host tier, which stay as they are while this object lives.
    """

    @property
    def blocks(self) -> list[int]: ...

class OffloadSlot:
    """One request of a connector."""

    def append(
        self,
        tokens: kvatlas._types.Integers,
        lora_name: str | None,
        cache_salt: str | None,
        keys: Mapping[int, Sequence[int]],
        adapter_weights: str = "",
        seals: bytes | None = None,
    ) -> list[int]:
        """
        Adds whole blocks, some with further keys, and returns their sequence hashes.
        """

    def find(self, seals: bytes) -> int:
        """
        How many of these blocks are held. The chain becomes the prefix that ends with them.
        """

    def __len__(self) -> int: ...
    def wait_for_arrivals(self, timeout: float) -> bool: ...
    def hash_of(self, group: int, end: int) -> int: ...
    def locate(self, first: int, end: int) -> bytes:
        """The value of each block's tier, up to the first that none holds."""

    def locate_group(self, group: int, block_size: int, first: int, end: int) -> bytes:
        """The value of each block's tier, or 0 if none holds it."""

    def match(self, first: int, end: int, others: Sequence[tuple[int, int]] = []) -> CacheHit: ...
    def read_ahead(self, end: int, others: Sequence[tuple[int, int]]) -> None: ...
    def lend(self, blocks: Sequence[int]) -> HostLoan: ...
    def load(self, blocks: Sequence[int]) -> None: ...
    @property
    def fetching(self) -> bool: ...
    @property
    def loading(self) -> bool: ...
    def wait(self) -> int: ...
    def store(self, first: int, blocks: Sequence[int]) -> None: ...
    def store_others(self, others: Sequence[tuple[int, int]], blocks: Sequence[int]) -> None: ...
    def release(self) -> None: ...

class LayerLoad:
    """A copy from the host tier to the device, in stages of whole layers."""

    def __init__(
        self, worker: TierStorage, host_blocks: Sequence[int], device_blocks: Sequence[int], stages: Sequence[int]
    ) -> None: ...
    def wait(self, stage: int, timeout: float) -> None:
        """Raises RuntimeError if the stage fails or is late."""

    @property
    def ready(self) -> bool: ...

class Offloader:
    """A connector's block manager and publisher."""

    def __init__(
        self,
        tiers: TierStorage,
        block_size: int,
        *,
        disk_filter: bool,
        keep_events: bool,
        nats: str,
        namespace: str,
        model: str,
        worker: str,
        routing_group: str,
        dp_rank: int,
        url: str,
        groups: Sequence[tuple[int, int, int | None]] = [],
        device_blocks: int = 0,
    ) -> None: ...
    def watch_engine(self, engine: str, endpoint: str = "", bind: bool = False, replay_endpoint: str = "") -> None:
        """
        Publishes the engine's own events too. Without an endpoint, they are polled at its URL.
        """

    def open(self, priority: int) -> OffloadSlot: ...
    def reclaim(self, blocks: Sequence[int]) -> None: ...
    def reset(self) -> None: ...
    def stats(self, tier: Tier) -> TierStats: ...
    def read_stats(self, tier: Tier) -> tuple[int, float, int]:
        """
        The blocks whose reads were timed, the seconds that they took, and the blocks being read now.
        """

    def peer_stats(self) -> tuple[dict[str, int], int, int, int]:
        """
        The fetches by outcome, the blocks fetched and lent, and the collisions.
        """

    def measure_disk(self, blocks: int) -> None: ...
    def drain(self, timeout: float) -> bool: ...
    def set_rates(self, prefill: float, host: float, disk: float) -> None: ...
    def take_events(self) -> list[tuple[str, Tier, list[int]]]: ...
    @property
    def events_pending(self) -> bool: ...
    @property
    def publishes(self) -> bool: ...
    def publish_device_events(self, batch: bytes) -> None: ...
    def set_load(self, running: int, waiting: int) -> None: ...
    def close(self) -> None:
        """Lets queued offloads finish, and says goodbye."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...
