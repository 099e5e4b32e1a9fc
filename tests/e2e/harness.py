"""Starts real processes on loopback and talks to them."""

import functools
import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("KVATLAS_BUILD", ROOT / "build"))
KVATLAS = str(BUILD / "bin" / "kvatlas")
NATS_SERVER = shutil.which("nats-server") or "/usr/sbin/nats-server"


@functools.cache
def sanitizer():
    """The sanitizer that the program was built with: "asan", which comes with UBSan, or "tsan", or else None."""
    found = re.search(rb"__([at]san)_init", Path(KVATLAS).read_bytes())
    return found and found[1].decode()


def data_set(name):
    """A file in the folder that KVATLAS_TEST_DATA names. The test is skipped without it."""
    path = Path(os.environ.get("KVATLAS_TEST_DATA", ROOT / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not in KVATLAS_TEST_DATA")
    return path


def _ports():
    # Below the range that the kernel gives to outgoing connections, so that none takes a port before its server does.
    start = os.getpid() * 197
    for step in range(10**9):
        yield 10000 + (start + step) % 22000


_PORTS = _ports()


def free_port():
    for port in _PORTS:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
            return port


def eventually(condition, timeout=30):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.02)
    return result


def kvatlas(*arguments, stdin=None, env=None, timeout=120):
    """Runs a command of the program to its end."""
    return subprocess.run(
        [KVATLAS, *map(str, arguments)],
        input=stdin,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def connect(url, tls=None, timeout=60):
    """`tls` is the client's SSLContext, for a server that speaks HTTPS."""
    address = urlsplit(url).netloc
    if tls:
        return http.client.HTTPSConnection(address, timeout=timeout, context=tls)
    return http.client.HTTPConnection(address, timeout=timeout)


def request(method, url, body=None, headers=None, timeout=60, tls=None):
    """Sends bytes as they are, and any other body as JSON."""
    parts = urlsplit(url)
    connection = connect(url, tls, timeout)
    if body is not None and not isinstance(body, bytes):
        body = json.dumps(body).encode()
    try:
        target = url.split(parts.netloc, 1)[1] or "/"
        connection.request(method, target, body, {"Content-Type": "application/json"} | (headers or {}))
        reply = connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())
    finally:
        connection.close()


class Process:
    """A child process whose output goes to a log file. With a port, it is up once that port accepts."""

    def __init__(self, command, log_path, port=None, scheme="http", env=None, host="127.0.0.1", tls=None):
        self.tls, scheme = tls, "https" if tls else scheme
        self.command, self.log_path, self.port = [str(word) for word in command], log_path, port
        self.env = os.environ | (env or {})
        self.host, self.family = host, socket.AF_INET6 if ":" in host else socket.AF_INET
        self.url = f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
        self.start()

    def start(self):
        with open(self.log_path, "ab") as log:
            self.child = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env)
        if self.port:
            eventually(self._accepts)

    def _accepts(self):
        assert self.child.poll() is None, f"{self.command} exited:\n{self.log}"
        with socket.socket(self.family) as probe:
            return probe.connect_ex((self.host, self.port)) == 0

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def peak_memory(self):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.child.pid}/status").read_text())[0]) << 10

    def signal(self, number):
        self.child.send_signal(number)

    def stop(self):
        """Sends SIGTERM and returns the exit status."""
        self.signal(signal.SIGTERM)
        return self.child.wait(60)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def request(self, method, path, body=None, **options):
        return request(method, self.url + path, body, **({"tls": self.tls} | options))

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.request("POST", path, body, **options)

    def delete(self, path, **options):
        return self.request("DELETE", path, **options)


class Stage:
    """The processes of one test."""

    def __init__(self, folder):
        self.folder = folder
        self.processes = []

    def start(self, *command, **options):
        process = Process(command, self.folder / f"process-{len(self.processes)}.log", **options)
        self.processes.append(process)
        return process

    def nats(self, *flags):
        port = free_port()
        return self.start(NATS_SERVER, "-a", "127.0.0.1", "-p", port, *flags, port=port, scheme="nats")

    def listening(self, command, *flags, port=None, **options):
        port = port or free_port()
        return self.start(KVATLAS, command, "--listen", f"127.0.0.1:{port}", *flags, port=port, **options)

    def serve(self, *flags, **options):
        return self.listening("serve", *flags, **options)

    def mock_engine(self, worker, *flags, model="m", **options):
        return self.listening("mock-engine", "--worker", worker, "--model", model, *flags, **options)

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            print(f"--- {' '.join(process.command)}\n{process.log[-3000:]}")
            assert "Sanitizer:" not in process.log and "runtime error:" not in process.log
