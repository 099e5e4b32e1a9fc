"""Identifies weights, so that blocks on disk are reused only where they are valid."""

import hashlib
import os
from pathlib import Path

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def weight_files(location: str) -> list[tuple[str, int, int]]:
    """Returns the name, size and modification time of each local weight file. A model on a hub has none."""
    found = [(file.name, file.stat()) for file in _weight_paths(location)]
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found]


def weights_digest(location: str) -> str:
    """Stands for the weights' bytes, and so is equal on every machine that has them. It reads them all."""
    content = hashlib.sha256()
    for file in _weight_paths(location):
        with file.open("rb") as weights:
            while piece := weights.read(1 << 20):
                content.update(piece)
    return content.hexdigest()


def _weight_paths(location: str) -> list[Path]:
    path = Path(location)
    files = sorted(path.iterdir()) if os.path.isdir(path) else [path]
    return [file for file in files if file.suffix in WEIGHT_SUFFIXES and os.path.isfile(file)]
