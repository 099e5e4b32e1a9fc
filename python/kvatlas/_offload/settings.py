"""A connector's settings.

Each is read from the engine's configuration, or else from a variable such as KVATLAS_HOST_CACHE_GB for host_cache_gb.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True)
class Settings:
    host_cache_gb: float = 0.0
    host_cache_blocks: int = 0
    disk_cache_gb: float = 0.0
    disk_cache_blocks: int = 0
    disk_dir: str = ""
    disk_filter: bool = True
    direct_io: bool = True
    revision: str = ""
    always_load: bool = False
    peer_listen: str = ""
    peer_tls: bool = False
    nixl_library: str = ""

    nats: str = ""
    namespace: str = "default"
    model: str = ""
    worker: str = ""
    routing_group: str = "default"
    url: str = ""

    leader_address: str = ""
    start_timeout_s: float = 600.0
    transfer_timeout_s: float = 30.0

    @property
    def has_host(self) -> bool:
        return bool(self.host_cache_gb or self.host_cache_blocks)

    @property
    def has_disk(self) -> bool:
        return bool(self.disk_cache_gb or self.disk_cache_blocks)


def read_settings(config: Mapping[str, Any]) -> Settings:
    """Raises a ValueError that names the setting if one is unknown or has a bad value."""
    defaults = {field.name: field.default for field in fields(Settings)}
    if unknown := sorted(config.keys() - defaults.keys()):
        raise ValueError(f"kvatlas has no setting {unknown[0]!r}; it has {', '.join(defaults)}")
    values: dict[str, Any] = {}
    for name, default in defaults.items():
        variable = f"KVATLAS_{name.upper()}"
        if name in config:
            values[name] = _convert(name, config[name], default)
        elif os.environ.get(variable):
            values[name] = _convert(variable, os.environ[variable], default)
    settings = Settings(**values)
    if not (settings.has_host or settings.has_disk):
        raise ValueError("kvatlas needs a tier: set host_cache_gb, or disk_cache_gb and disk_dir")
    if settings.has_disk and not settings.disk_dir:
        raise ValueError("kvatlas needs disk_dir for its disk tier")
    return settings


def _convert(origin: str, value: Any, default: object) -> bool | float | str:
    text = str(value)
    if isinstance(default, bool):
        if text.lower() in {"true", "1", "false", "0"}:
            return text.lower() in {"true", "1"}
        expected = "true or false"
    elif isinstance(default, int | float):
        try:
            number = type(default)(text)
            if math.isfinite(number) and 0 <= number < 2**32:
                return number
        except ValueError:
            pass
        expected = f"a {'whole ' if isinstance(default, int) else ''}number, 0 or more"
    elif isinstance(value, str | int):
        return text
    else:
        expected = "text"
    raise ValueError(f"{origin} is {value!r}, but must be {expected}")
