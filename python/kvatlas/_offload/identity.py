"""Identifies weights, so that blocks on disk are reused only where they are valid."""

import hashlib
import os
from pathlib import Path

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def weight_files(location: str) -> list[tuple[str, int, int]]:
    """Returns the name, size and modification time of each local weight file. A model on a hub has none."""
    path = Path(location)
    files = sorted(path.iterdir()) if os.path.isdir(path) else [path]
    found = [(file.name, file.stat()) for file in files if file.suffix in WEIGHT_SUFFIXES and os.path.isfile(file)]
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]
