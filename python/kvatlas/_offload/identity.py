"""Identifies weights, so that blocks on disk are reused only where they are valid."""

import contextlib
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


def local_weights(location: str, revision: str | None) -> object:
    """What changes when a model does: its files, or for a model from the Hugging Face hub, the commit in its cache."""
    configuration = Path(location, "config.json")
    if configuration.is_file():
        return weight_files(location), configuration.read_bytes()
    from huggingface_hub import try_to_load_from_cache  # every engine has it

    with contextlib.suppress(ValueError):
        if isinstance(cached := try_to_load_from_cache(location, "config.json", revision=revision), str):
            return Path(cached).parent.name
    return revision, weight_files(location)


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
