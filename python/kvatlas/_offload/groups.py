"""A model's cache groups, and what each of them needs for a request to resume after a number of tokens.

Layers of one kind form a group with its own block table. Llama has one. gpt-oss has a group of full attention and a
group with a window of 128 tokens, so a hit of 4,096 tokens needs all of the first and the last 127 of the second.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

MAX_GROUPS = 256


@dataclass(frozen=True)
class CacheGroup:
    index: int
    """The engine's number for the group."""
    kind: Literal["full", "window", "chunk", "state"]
    block_size: int
    span: int = 0
    """The tokens in a sliding window, the newest included, or in a chunk of chunked attention."""

    def needed(self, start: int, end: int) -> range:
        """The blocks to load so as to resume after `end` tokens, if the request could already resume after `start`."""
        if self.kind == "window":
            start = max(start, end - self.span + 1)
        elif self.kind == "chunk":
            start = max(start, end - end % self.span)
        elif self.kind == "state":
            start = max(start, end - 1)
        return range(start // self.block_size, end // self.block_size)


class CacheGroups:
    def __init__(self, groups: Iterable[CacheGroup]) -> None:
        """Raises ValueError, with the reason, if the tiers cannot hold these groups."""
        self.all = list(groups)
        chain = next((group for group in self.all if group.kind == "full"), None)
        if chain is None:
            raise ValueError(
                "none of its layers has full attention, and the tiers keep the others' blocks beside those"
            )
        if any(group.index >= MAX_GROUPS for group in self.all):
            raise ValueError(f"its KV cache has more than {MAX_GROUPS} groups")
        self.chain = chain
        """The group whose blocks are hashed, and which routers match."""
        self.others = [group for group in self.all if group is not chain]
        self.unit = math.lcm(*(group.block_size for group in self.all))
        """A hit is a multiple of this many tokens."""
