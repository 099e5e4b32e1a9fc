"""Serves an engine that sees the tiers as a store of pages, each named by a digest of all the tokens up to its end.

Such an engine gives a page's tokens only when it stores the page. The digest becomes the block's seal, by which the
block manager finds it again, also after a restart and after a fetch from a peer. Every method blocks, and is
thread-safe.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from kvatlas._core import OffloadSlot
from kvatlas._offload.identity import digest
from kvatlas._offload.tiers import Tiers

SEAL_BYTES = 16


class Page(NamedTuple):
    key: bytes
    """A cryptographic digest of 16 bytes or more."""
    tokens: Sequence[int]
    place: int
    """Its number in the memory that the engine has lent."""


class PageStore:
    def __init__(self, tiers: Tiers) -> None:
        self._offloader, self._timeout = tiers.offloader, tiers.settings.transfer_timeout_s

    def count(self, keys: Sequence[bytes]) -> int:
        """How many of the leading pages are held. It pins nothing."""
        return self._offloader.open(0).find(_seals(keys))

    def load(self, keys: Sequence[bytes], places: Sequence[int]) -> int:
        """Returns how many of the leading pages arrived and passed their checks. Nothing is written afterwards."""
        slot = self._offloader.open(0)
        found = slot.find(_seals(keys))
        hit = slot.match(len(slot) - found, len(slot))
        slot.load(list(places[: hit.host_blocks + hit.disk_blocks]))
        return slot.wait()

    def store(self, parent: bytes | None, pages: Sequence[Page], adapter: str | None, salt: str | None) -> int:
        """Returns how many of the leading pages are now held: none, unless the page before them is."""
        slot = self._offloader.open(0)
        if not pages or (parent is not None and not slot.find(_seals([parent]))):
            return 0
        first, keys, places = len(slot), [page.key for page in pages], [page.place for page in pages]
        # The keys may cover something that routers do not know of. The first prompt then keeps the plain hashes.
        is_taken = parent is None and self._has_twin(pages[0], adapter, salt)
        _append(slot, pages, adapter, salt, {0: [digest(keys[0])]} if is_taken else {})
        slot.store(first, places)
        slot.wait_for_arrivals(self._timeout)
        self._offloader.reclaim(places)
        return self.count(keys)

    def _has_twin(self, page: Page, adapter: str | None, salt: str | None) -> bool:
        """Whether another key's page has the hash that this first page of a prompt would get."""
        by_hash, by_key = self._offloader.open(0), self._offloader.open(0)
        by_hash.append(array("I", page.tokens), adapter, salt, {}, seals=bytes(SEAL_BYTES))
        _append(by_key, [page], adapter, salt, {})
        return by_hash.locate(0, 1) != by_key.locate(0, 1)


def _seals(keys: Sequence[bytes]) -> bytes:
    return b"".join(key[:SEAL_BYTES] for key in keys)


def _append(
    slot: OffloadSlot, pages: Sequence[Page], adapter: str | None, salt: str | None, extra: dict[int, list[int]]
) -> None:
    tokens = array("I", [token for page in pages for token in page.tokens])
    slot.append(tokens, adapter, salt, extra, seals=_seals([page.key for page in pages]))
