"""Keeps apart different LoRA adapters that are loaded under one name.

A router knows an adapter by its name alone. So the first adapter to use a name gets the plain hashes, which the
router can match, and any other gets a further key, which makes its blocks safe but invisible.
"""

import json
from pathlib import Path
from typing import Any

from kvatlas.vllm._identity import digest, weight_files


class AdapterKeys:
    def __init__(self, record: Path | None, cache_is_empty: bool) -> None:
        """`record` keeps the names' owners for as long as the disk keeps their blocks."""
        self._record = record
        self._owners: dict[str, int] | None = None
        if cache_is_empty or record is None:
            self.forget()
            return
        try:
            self._owners = dict(json.loads(record.read_text(encoding="utf-8-sig")))
        except (OSError, ValueError, TypeError):
            self._owners = None  # Any name may have had an owner.

    def forget(self) -> None:
        """Call it when every tier is empty."""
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
