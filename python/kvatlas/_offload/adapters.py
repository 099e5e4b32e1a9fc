"""Stops different LoRA adapters that are loaded under the same name from sharing blocks.

A router knows an adapter only by its name. The first adapter to use a name therefore owns it, and its blocks get the
ordinary hashes, which the router can match. Any other adapter with that name has an extra key mixed into its hashes. It
can still reuse its own blocks, but the router cannot match them.

On another machine, another adapter may own the name. So where there are peers, a digest of the weights goes into the
seals of the adapter's blocks.

Adapters are told apart by their files, which may be on a slow network mount. So a thread of its own looks at them.
"""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from kvatlas._offload.files import read_json, write_json
from kvatlas._offload.identity import digest, weight_files, weights_digest

MAX_WAITING_JOBS = 1024
MAX_REMEMBERED_DIGESTS = 4096


class Identity(NamedTuple):
    extra_key: int | None
    """None if the adapter owns its name."""
    weights: str
    """Empty without peers."""


Key = Future[Identity]


class AdapterKeys:
    """Remembers which adapter owns each name. No method but the constructor waits for a file."""

    def __init__(self, record: Path | None, cache_is_empty: bool, has_peers: bool = False) -> None:
        """`record` is a file that stores the owner of each name, because blocks on disk outlive this process."""
        self._record, self._has_peers = record, has_peers
        self._owners: dict[str, int] | None = None
        if cache_is_empty or record is None:
            self._forget()
        else:
            try:
                self._owners = dict(read_json(record))
            except (OSError, ValueError, TypeError):
                self._owners = None  # The owners are unknown, so every adapter gets an extra key.
        self._waiting: dict[tuple[str, str], Key] = {}
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = queue.SimpleQueue()
        # Python would wait for a thread of concurrent.futures at exit, even for one that a dead mount has stopped.
        threading.Thread(target=self._work, name="kvatlas-adapters", daemon=True).start()

    def key(self, name: str, path: str) -> Key:
        """The future fails if the adapter's files cannot be examined."""
        self._waiting = {adapter: key for adapter, key in self._waiting.items() if not (key.running() or key.done())}
        if (name, path) not in self._waiting:
            self._waiting[name, path] = self._submit(lambda: self._key(name, path))
        return self._waiting[name, path]

    def forget(self) -> None:
        """Forgets the owners of all names. Call it only when every tier is empty."""
        self._waiting.clear()
        self._submit(self._forget)

    def close(self) -> None:
        self._jobs.put(None)

    def _submit(self, job: Callable[[], object]) -> Future[Any]:
        result: Future[Any] = Future()
        if self._jobs.qsize() < MAX_WAITING_JOBS:
            self._jobs.put((result, job))
        else:
            result.set_exception(OSError(f"{MAX_WAITING_JOBS} adapters are waiting for the file system"))
        return result

    def _work(self) -> None:
        for result, job in iter(self._jobs.get, None):
            result.set_running_or_notify_cancel()
            try:
                result.set_result(job())
            except (OSError, ValueError) as error:
                result.set_exception(error)

    def _key(self, name: str, path: str) -> Identity:
        fingerprint = digest(path, weight_files(path))
        if self._owners is not None and name not in self._owners:
            self._owners[name] = fingerprint
            self._save()
        owns_name = self._owners is not None and self._owners[name] == fingerprint
        return Identity(None if owns_name else fingerprint, _weights(path, fingerprint) if self._has_peers else "")

    def _forget(self) -> None:
        self._owners = {}
        self._save()

    def _save(self) -> None:
        try:
            if self._record is not None:
                write_json(self._record, self._owners)
        except OSError:
            self._owners = None


@functools.lru_cache(MAX_REMEMBERED_DIGESTS)
def _weights(path: str, _fingerprint: int) -> str:
    """The files are read again only when their fingerprint changes."""
    return weights_digest(path)
