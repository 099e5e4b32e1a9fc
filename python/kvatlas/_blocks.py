"""Handles to KV blocks. A block can be reused only once no handle, layer or tensor refers to it."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, overload

from kvatlas import _core
from kvatlas._memory import Exportable, Memory


class Layer(Exportable):
    """One layer of a block. Through DLPack, it is a tensor of shape [outer, block_size, inner]."""

    def __init__(self, block: Block, index: int) -> None:
        self._memory = block._memory
        self.block = block
        self.index = index

    def _view(self) -> Any:
        return self.block._view(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layer) and other.block is self.block and other.index == self.index

    def __hash__(self) -> int:
        return hash((self.block, self.index))

    def __repr__(self) -> str:
        return f"<layer {self.index} of {self.block!r}>"


class Block(Exportable, Sequence[Layer]):
    """One KV block, which is a sequence of layers.

    Through DLPack, it is a tensor of shape [layers, outer, block_size, inner], read-only once the block is registered.
    """

    def __init__(self, manager: object, tier: _core.Tier, handle: _core.BlockHandle, memory: Memory) -> None:
        self._manager = manager
        self._handle = handle
        self._memory = memory
        self.tier = tier

    @property
    def id(self) -> int:
        """The block's position in its tier's memory."""
        return self._handle.id

    @property
    def hash(self) -> int | None:
        """The block's sequence hash, or None until the block is registered."""
        return self._handle.hash

    def _view(self, layer: int | None = None) -> Any:
        return self._memory.blocks.view(self.id, layer, self.hash is None, self)

    def __len__(self) -> int:
        return self._memory.blocks.layers

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> list[Layer]: ...
    def __getitem__(self, index: int | slice) -> Layer | list[Layer]:
        if isinstance(index, slice):
            return [Layer(self, layer) for layer in range(len(self))[index]]
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there is no layer {index} among {len(self)}")
        return Layer(self, operator.index(index) % len(self))

    def __repr__(self) -> str:
        return f"<{self.tier.name.lower()} block {self.id}>"


class BlockList(Sequence[Block]):
    """A sequence of blocks, as returned by BlockManager.allocate() and BlockManager.match()."""

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = tuple(blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    @overload
    def __getitem__(self, index: int) -> Block: ...
    @overload
    def __getitem__(self, index: slice) -> BlockList: ...
    def __getitem__(self, index: int | slice) -> Block | BlockList:
        return BlockList(self._blocks[index]) if isinstance(index, slice) else self._blocks[index]

    def __repr__(self) -> str:
        return f"BlockList({list(self._blocks)})"
