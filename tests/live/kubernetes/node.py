"""Stands in for the scheduler, a kubelet, kube-proxy and the cluster's DNS. It enforces no network policy."""

import contextlib
import itertools
import random
import socket
import threading
import time

from control_plane import HOST
from harness import KVATLAS, NATS_SERVER
from pod import Pod, ip


def in_background(work, *arguments):
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def mock_for_vllm(words):
    """A mock engine that listens where `vllm serve` would with these arguments."""
    flags = dict(word.split("=", 1) for word in words if "=" in word)
    host = f"[{flags['--host']}]" if ":" in flags["--host"] else flags["--host"]
    listen = ["--listen", f"{host}:{flags['--port']}", "--dp-ranks", flags.get("--data-parallel-size", 1)]
    return [KVATLAS, "mock-engine", "--worker", "mock", "--model", words[0], "--step-time", "20ms", *listen]


def pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


class Node:
    def __init__(self, control_plane, folder):
        self.control_plane, self.folder = control_plane, folder
        self.programs = {
            "kvatlas": lambda words: [KVATLAS, *words],
            "nats": lambda words: [NATS_SERVER, *words],
            "vllm/vllm-openai": mock_for_vllm,
        }
        # With -1, a pod's first address is its IPv6 one.
        self.order = 1
        self.hosts = folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.pods, self.threads, self.listeners = {}, [], {}
        self.abandoned = set()
        self.is_closing = False
        self.numbers = itertools.count()

    @staticmethod
    def make_network():
        ip("link", "add", "pods", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        ip("address", "add", f"{HOST}/16", "dev", "pods")
        ip("address", "add", "fd00:244::1/64", "nodad", "dev", "pods")
        ip("route", "add", "local", "10.96.0.0/16", "dev", "lo")

    def __enter__(self):
        self.threads.append(in_background(self._follow))
        return self

    def __exit__(self, *_):
        self.is_closing = True
        for pod in self.pods.values():
            pod.is_terminating = True
        for thread in self.threads:
            thread.join(30)

    def live_pods(self, namespace, labels):
        return [
            pod
            for pod in list(self.pods.values())
            if pod.namespace == namespace and not pod.is_terminating and labels.items() <= pod.labels.items()
        ]

    def _follow(self):
        while not self.is_closing:
            with contextlib.suppress(OSError):
                self._offer(self.control_plane.call("GET", "/api/v1/services")["items"])
                self._run(self.control_plane.call("GET", "/api/v1/pods")["items"])
            time.sleep(0.3)

    def _run(self, manifests):
        wanted = {each["metadata"]["uid"]: each for each in manifests if "deletionTimestamp" not in each["metadata"]}
        for uid, manifest in wanted.items():
            if uid not in self.pods and manifest["metadata"]["namespace"] not in self.abandoned:
                self.pods[uid] = Pod(self, manifest, next(self.numbers))
                self.threads.append(in_background(self.pods[uid].run))
        for uid, pod in self.pods.items():
            pod.is_terminating |= uid not in wanted or pod.namespace in self.abandoned

    def _offer(self, services):
        lines = ["127.0.0.1 localhost"]
        for service in services:
            name, namespace, spec = service["metadata"]["name"], service["metadata"]["namespace"], service["spec"]
            if "selector" not in spec or namespace in self.abandoned:
                continue
            lines.append(f"{spec['clusterIP']} {name} {name}.{namespace}.svc")
            for port in spec["ports"]:
                if (address := (spec["clusterIP"], port["port"])) not in self.listeners:
                    self.listeners[address] = socket.create_server(address)
                    in_background(
                        self._accept, self.listeners[address], namespace, spec["selector"], port["targetPort"]
                    )
        # The pods have this very file mounted.
        if (text := "\n".join(lines) + "\n") != self.hosts.read_text():
            self.hosts.write_text(text)

    def _accept(self, listener, namespace, selector, port):
        while True:
            in_background(self._forward, listener.accept()[0], namespace, selector, port)

    def _forward(self, client, namespace, selector, port):
        ready = [pod for pod in self.live_pods(namespace, selector) if pod.is_ready]
        with client, contextlib.suppress(OSError, IndexError):
            pod = random.choice(ready)
            with socket.create_connection((pod.addresses[0], pod.port(port))) as server:
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                upstream = in_background(pump, client, server)
                pump(server, client)
                upstream.join()
