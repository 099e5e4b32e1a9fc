"""Runs Envoy with the configuration in deploy/, on other ports of loopback."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

CONFIG = Path(__file__).resolve().parents[2] / "deploy/envoy.yaml"
ENVIRONMENT = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "kvatlas/envoy"


def envoy_config(port: int, picker_port: int, worker_ports: Sequence[int], authority: Path) -> str:
    """It takes up to four workers."""
    ports = {8080: port, 9002: picker_port} | dict(enumerate(worker_ports, 8001))
    lines = []
    for line in CONFIG.read_text().replace("ca.crt", str(authority)).splitlines():
        found = re.search(r"port_value: (\d+)", line)
        if not found:
            lines.append(line)
        elif int(found[1]) in ports:
            lines.append(line.replace(found[1], str(ports[int(found[1])])))
    return "\n".join(lines)


def without_picker(config: str) -> str:
    """Envoy then takes the workers in turn."""
    return config.replace("- name: picker\n", "- name: picker\n                    disabled: true\n", 1)


def envoy_command(config: str) -> list[str]:
    (program,) = ENVIRONMENT.glob("lib/python*/site-packages/envoy/_bin/envoy")
    return [str(program), "--disable-hot-restart", "--concurrency", "1", "--log-level", "warn", "--config-yaml", config]
