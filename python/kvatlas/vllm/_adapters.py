"""Stops different LoRA adapters that are loaded under the same name from sharing blocks.

A router knows an adapter only by its name. The first adapter to use a name therefore owns it, and its blocks get the
ordinary hashes, which the router can match. Any other adapter with that name has an extra key mixed into its hashes. It
can still reuse its own blocks, but the router cannot match them.
"""

import json
from pathlib import Path
from typing import Any

from kvatlas.vllm._identity import digest, weight_files


class AdapterKeys:
    """Remembers which adapter owns each name, and gives every other adapter with that name its extra key."""

    def __init__(self, record: Path | None, cache_is_empty: bool) -> None:
        """`record` is a file that stores the owner of each name, because blocks on disk outlive this process."""
        self._record = record
        self._owners: dict[str, int] | None = None
        if cache_is_empty or record is None:
            self.forget()
            return
        try:
            self._owners = dict(json.loads(record.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, TypeError):
            self._owners = None  # The owners are unknown, so every adapter gets an extra key.

    def forget(self) -> None:
        """Forgets the owners of all names. Call it only when every tier is empty."""
        self._owners = {}
        self._save()

    def key(self, lora_request: Any) -> int | None:
        name, path = lora_request.lora_name, lora_request.lora_path
        fingerprint = digest(path, weight_files(path))
        if self._owners is not None and name not in self._owners:
            self._owners[name] = fingerprint
            self._save()
        return None if self._owners is not None and self._owners[name] == fingerprint else fingerprint

    def _save(self) -> None:
        if self._record is None:
            return
        try:
            self._record.touch(mode=0o600)
            self._record.write_text(json.dumps(self._owners))
        except OSError:
            self._owners = None
