"""The small JSON files that a connector keeps beside its disk tier."""

import json
import os
from pathlib import Path
from typing import Any


def read_json(path: Path) -> Any:
    """Raises OSError or ValueError."""
    return json.loads(path.read_text(encoding="utf-8-sig"))


def write_json(path: Path, value: object) -> None:
    """Replaces the file in one step, so that a kill leaves the old one or the new one. Raises OSError."""
    draft = path.with_suffix(".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump(value, file)
    draft.replace(path)
