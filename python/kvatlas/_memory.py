"""An engine's KV cache, and the DLPack support that turns it, its blocks and their layers into tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from kvatlas import _core

# For each data type, DLPack's type code and the width in bits.
_DTYPES = {
    "float16": (2, 16),
    "bfloat16": (4, 16),
    "float32": (2, 32),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
    "int8": (0, 8),
    "uint8": (1, 8),
}
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_NO_WAIT, _LEGACY_STREAM = -1, 1


@dataclass
class Memory:
    """The memory that holds one tier's blocks."""

    blocks: _core.BlockMemory
    # The CUDA stream that writes the blocks. A DLPack consumer waits for the work queued on it.
    stream: int = _LEGACY_STREAM
    # The number of tokens in a block, or None if it is unknown, as it is for borrowed tensors.
    block_size: int | None = None


class Exportable(ABC):
    """A base class for objects that NumPy, PyTorch and others can view through DLPack, without a copy.

    A tensor that is made this way keeps the memory alive.
    """

    _memory: Memory

    @abstractmethod
    def _view(self) -> Any: ...

    def __dlpack_device__(self) -> tuple[int, int]:
        gpu = self._memory.blocks.gpu
        return (_DLPACK_CPU, 0) if gpu is None else (_DLPACK_CUDA, gpu)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Exports the memory. On a GPU, `stream` is made to wait for the work already queued on the compute stream."""
        capsule = self._view().__dlpack__(max_version=max_version, dl_device=dl_device, copy=copy)
        gpu = self._memory.blocks.gpu
        if stream is None:
            stream = _NO_WAIT if gpu is None else _LEGACY_STREAM
        if stream == _NO_WAIT:
            return capsule
        if gpu is None:
            raise BufferError("this memory is not on a GPU, so stream must be None")
        if stream < _LEGACY_STREAM:
            raise BufferError(f"stream {stream} is not allowed by DLPack; the legacy default stream is 1")
        if stream != self._memory.stream:
            _core.order_streams(self._memory.stream, stream, gpu)
        return capsule


class KvCache(Exportable):
    """The memory of an engine's KV cache, which is the device tier.

    Through DLPack, it is a tensor of shape [blocks, layers, outer, block_size, inner].
    """

    def __init__(
        self,
        *,
        blocks: int,
        layers: int,
        block_size: int,
        inner: int,
        outer: int = 2,
        dtype: str = "float16",
        device: int | None = 0,
    ) -> None:
        """Allocates zeroed memory on GPU `device`, or in host memory if `device` is None or there is no GPU.

        `inner` is heads times head size. `outer` is 2 for keys and values, and 1 for MLA.
        """
        if dtype not in _DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
        sizes = {"blocks": blocks, "layers": layers, "outer": outer, "block_size": block_size, "inner": inner}
        for name, size in sizes.items():
            if not 0 < size < 2**32:
                raise ValueError(f"{name} must be from 1 to {2**32 - 1}, not {size}")
        self._memory = Memory(
            _core.BlockMemory.allocate(blocks, layers, outer, block_size, inner, *_DTYPES[dtype], device),
            block_size=block_size,
        )

    @classmethod
    def from_tensors(cls, layers: Iterable[object], *, blocks: int, block_axis: int = 0) -> KvCache:
        """Borrows an engine's own tensors, one for each layer, in any strided layout, and keeps them alive.

        `block_axis` is the axis that indexes blocks. Its size may be a multiple of `blocks`, for attention kernels that
        split each block into smaller ones.
        """
        cache = cls.__new__(cls)
        cache._memory = Memory(_core.BlockMemory.borrow(layers, blocks, block_axis))
        return cache

    @property
    def blocks(self) -> int:
        return self._memory.blocks.blocks

    @property
    def block_bytes(self) -> int:
        return self._memory.blocks.block_bytes

    def _view(self) -> Any:
        return self._memory.blocks.view(None, None, True, self)
