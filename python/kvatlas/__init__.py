"""A KV-cache index and block manager for LLM fleets.

- `Publisher` announces which blocks an engine has cached.
- `Index` follows those announcements, and says how much of a prompt each worker holds.
- `BlockManager`, with a `KvCache` and a `Worker`, manages an engine's blocks in GPU memory, host memory and on disk.
- `kvatlas.vllm` is a connector that adds the host and disk tiers to vLLM.
"""

from kvatlas._blocks import Block, BlockList, Layer
from kvatlas._core import (
    CacheHit,
    EventSink,
    Index,
    Leader,
    Match,
    NatsOptions,
    Publisher,
    PublisherStats,
    Slot,
    Tier,
    TierOptions,
    TierStats,
    local_hashes,
    sequence_hashes,
    why_no_gpu,
)
from kvatlas._core import version as __version__
from kvatlas._manager import BlockManager, Worker
from kvatlas._memory import KvCache

__all__ = [
    "Block",
    "BlockList",
    "BlockManager",
    "CacheHit",
    "EventSink",
    "Index",
    "KvCache",
    "Layer",
    "Leader",
    "Match",
    "NatsOptions",
    "Publisher",
    "PublisherStats",
    "Slot",
    "Tier",
    "TierOptions",
    "TierStats",
    "Worker",
    "__version__",
    "local_hashes",
    "sequence_hashes",
    "why_no_gpu",
]
