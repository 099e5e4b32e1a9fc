"""Works out what to say about the host and disk tiers on an engine's own event stream.

That stream names blocks by the engine's hashes, and carries their tokens. The tiers store neither, so both can come
only from a request. A block that an earlier run left on disk is therefore not announced until a request uses it.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from kvatlas._core import Tier

Name = TypeVar("Name")
Details = TypeVar("Details")


class Announcer(Generic[Name, Details]):
    """A block's Name is all that its removal needs, and its Details are the rest of what its arrival needs."""

    def __init__(self, max_described: int) -> None:
        self._max_described = max_described
        self._described: OrderedDict[int, tuple[Name, Details]] = OrderedDict()
        # For each tier, maps each block's sequence hash to the name it was announced under, or to None if it was not.
        self._held: dict[Tier, dict[int, Name | None]] = {Tier.HOST: {}, Tier.DISK: {}}
        # The names of the held blocks that were announced before a reset, and not since.
        self._in_doubt: dict[tuple[Tier, int], Name] = {}
        self._due: list[tuple[Tier, int]] = []

    def describe(self, block: int, description: Callable[[], tuple[Name, Details]]) -> None:
        """Call it for each block that a request offers to the tiers. `description` is called at once, if at all."""
        if block not in self._described:
            self._described[block] = description()
            if len(self._described) > self._max_described:
                self._described.popitem(last=False)
        self._described.move_to_end(block)
        self._due += [(tier, block) for tier, held in self._held.items() if block in held and held[block] is None]

    def subscribers_forgot(self) -> None:
        """Marks every block as not announced.

        When the engine clears its device's cache, some subscribers forget all tiers, although the host and disk tiers
        keep their blocks. Others keep them. So a block is removed before it is announced again, which is right for
        both.
        """
        for tier, held in self._held.items():
            self._in_doubt |= {(tier, block): name for block, name in held.items() if name is not None}
        self._held = {tier: dict.fromkeys(held) for tier, held in self._held.items()}

    def translate(self, changes: Iterable[tuple[str, Tier, list[int]]]) -> list[tuple[Tier, Name, Details | None]]:
        """Takes Offloader.take_events(). Returns arrivals with their details and removals without, in order."""
        out: list[tuple[Tier, Name, Details | None]] = []
        due, self._due = self._due, []
        for tier in self._held:
            self._announce(tier, [block for due_in, block in due if due_in == tier], out)
        for kind, tier, blocks in changes:
            held = self._held[tier]
            if kind == "stored":
                held.update(dict.fromkeys(blocks))
                self._announce(tier, blocks, out)
                continue
            for block in list(held) if kind == "cleared" else blocks:
                if (name := self._in_doubt.pop((tier, block), held.pop(block, None))) is not None:
                    out.append((tier, name, None))
        return out

    def _announce(self, tier: Tier, blocks: list[int], out: list[tuple[Tier, Name, Details | None]]) -> None:
        held = self._held[tier]
        new = [block for block in dict.fromkeys(blocks) if block in self._described and held.get(block, 0) is None]
        # Children go before their parents, as in an eviction.
        out += [
            (tier, name, None) for block in new[::-1] if (name := self._in_doubt.pop((tier, block), None)) is not None
        ]
        for block in new:
            name, details = self._described[block]
            held[block] = name
            out.append((tier, name, details))
