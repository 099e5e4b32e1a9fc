"""The processes of the proxy and routing benchmarks, all on loopback: mock engines, and each router before them."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

PEERS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "kvatlas/proxy-peers"
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def call(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    with LOCAL.open(urllib.request.Request(url, data, {"Content-Type": "application/json"}), timeout=30) as reply:
        return bytes(reply.read())


def as_flags(options: dict[str, object]) -> list[str]:
    named = {f"--{name.replace('_', '-')}": value for name, value in options.items() if value is not None}
    return [str(word) for pair in named.items() for word in pair if word is not True]


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log: Path

    def cpu_seconds(self) -> float:
        """User and system time of all its threads, from the process's own CPU clock."""
        return time.clock_gettime((~self.process.pid << 3) | 2)

    def busy_seconds(self) -> dict[str, float]:
        """For each of its threads, the time in which it has run or waited for a CPU."""
        busy = {}
        for thread in Path(f"/proc/{self.process.pid}/task").iterdir():
            with suppress(OSError):  # The thread may have ended.
                busy[thread.name] = sum(map(int, (thread / "schedstat").read_text().split()[:2])) / 1e9
        return busy

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def metric(self, name: str) -> float:
        """The sum over all its labels."""
        lines = call(f"{self.url}/metrics").decode().splitlines()
        values = [float(line.split()[-1]) for line in lines if line.startswith((f"{name} ", f"{name}{{"))]
        if not values:
            raise SystemExit(f"{self.process.args!r} has no metric {name}")
        return sum(values)

    def wait_until(self, condition: Callable[[], object], timeout_s: float = 120) -> None:
        deadline = time.monotonic() + timeout_s
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if condition():
                    return
            except OSError:
                pass
            time.sleep(0.05)
        raise SystemExit(f"{self.process.args!r} did not come up:\n{self.log.read_text()[-2000:]}")

    def wait_until_serving(self) -> None:
        self.wait_until(lambda: call(f"{self.url}/v1/completions", {"model": "m", "prompt": "Hello", "max_tokens": 1}))


class Fleet(ExitStack):
    """Mock engines that publish to a broker. Each takes `step` for a token of all its requests."""

    def __init__(self, build: Path, step: str) -> None:
        super().__init__()
        self.build, self.step = build, step
        self.engines: list[Server] = []

    def __enter__(self) -> "Fleet":
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.nats_port = free_port()
        self.nats = f"nats://127.0.0.1:{self.nats_port}"
        return self

    def start(self, port: int, *command: object, env: dict[str, str] | None = None) -> Server:
        log = self.folder / f"{port}.log"
        with log.open("wb") as output:
            words = [str(word) for word in command]
            process = subprocess.Popen(words, stdout=output, stderr=output, env=os.environ | (env or {}))
        self.callback(process.wait)
        self.callback(process.send_signal, signal.SIGKILL)
        return Server(f"http://127.0.0.1:{port}", process, log)

    def start_own(self, command: str, *flags: object) -> Server:
        port = free_port()
        server = self.start(port, self.build / "bin/kvatlas", command, "--listen", f"127.0.0.1:{port}", *flags)
        server.wait_until(lambda: call(f"{server.url}/health") is not None)
        return server

    def start_broker(self) -> None:
        nats_server = shutil.which("nats-server") or "/usr/sbin/nats-server"
        broker = self.start(self.nats_port, nats_server, "-a", "127.0.0.1", "-p", self.nats_port)
        broker.wait_until(lambda: "Server is ready" in broker.log.read_text())

    def start_engines(self, count: int = 4, events: bool = True, **options: object) -> None:
        """The options are flags of the mock engine. By default, its prefill takes no time."""
        if events:
            self.start_broker()
            options["nats"] = self.nats
        options = {"step_time": self.step, "decode_time": 0, "prefill_rate": 10**9, "cache_tokens": 1 << 21, **options}
        for n in range(count):
            flags = ["--worker", f"w{n}", "--model", "m", *as_flags(options)]
            self.engines.append(self.start_own("mock-engine", *flags))

    @cached_property
    def spare_engine(self) -> Server:
        """One that no router knows, and that answers at once."""
        return self.start_own(
            "mock-engine", "--worker", "spare", "--model", "m", "--no-delay", "--cache-tokens", 1 << 23
        )

    def empty_caches(self) -> None:
        for engine in self.engines:
            call(f"{engine.url}/reset_prefix_cache", {})

    def start_kvatlas(self, *flags: object) -> Server:
        """As it is deployed: it tokenizes each prompt, and follows the engines' events."""
        router = self.start_own("serve", "--nats", self.nats, *flags)
        router.wait_until(lambda: len(json.loads(call(f"{router.url}/workers"))) == len(self.engines))
        return router

    def start_kvatlas_on_text(self) -> Server:
        """Doing what the peers do: no tokens and no events, only the history of text."""
        router = self.start_own("serve", "--no-tokenize")
        for n, engine in enumerate(self.engines):
            call(f"{router.url}/register", {"instance_id": n, "model_name": "m", "url": engine.url, "block_size": 16})
        return router

    def start_peer(self, venv: Path, name: str, threads: int, *flags: object) -> Server:
        """Cache-aware and without logging or retries, unless the flags say otherwise."""
        port = free_port()
        command: list[object] = [venv / "bin" / name, *(["launch"] if name == "smg" else [])]
        command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
        command += ["--prometheus-port", free_port(), "--policy", "cache_aware", "--log-level", "error"]
        command += ["--disable-retries", "--disable-circuit-breaker", "--worker-startup-check-interval", 1]
        command += ["--worker-urls", *(engine.url for engine in self.engines), *flags]
        return self.start(port, *command, env={"TOKIO_WORKER_THREADS": str(threads)})

    def stream(self, server: Server, **options: object) -> dict[str, Any]:
        """Runs the client, whose flags are the options, and returns its report."""
        command = [str(self.build / "bin/bench_proxy"), "stream", "--url", server.url, *as_flags(options)]
        return dict(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout))
