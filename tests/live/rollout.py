"""Replaces mock workers one after another under load, each newcomer at its predecessor's address.

They leave in turn by SIGTERM and by kill -9, and come back in turn under a new id and under the old one.
"""

import asyncio
import itertools
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from harness import Stage, eventually
from service_api import active, await_exact, complete, scores

CLIENTS_A_WORKER = 3
NEW_FOR_SECONDS = 10
# A killed worker says no goodbye. Its scores last until its successor has outlived it by two heartbeats.
STALE_FOR_SECONDS = 6
PACE = ("--step-time", "100ms", "--prefill-rate", 100000, "--cache-tokens", 65536)


class Rollout:
    def __init__(self, stage, size):
        self.stage, self.size = stage, size
        self.nats = stage.nats().url
        self.service = stage.serve("--nats", self.nats)
        self.fleet = {f"old-{n}": self.start(f"old-{n}") for n in range(size)}
        await_exact(self.service, *self.fleet)
        self.running = True
        self.requests, self.failures = 0, []
        self.joined, self.markers = {}, {}
        self.worst_share, self.longest_stale = 0, 0

    def start(self, name, port=None):
        return self.stage.mock_engine(name, "--nats", self.nats, *PACE, port=port)

    async def converse(self, seed):
        generator = random.Random(seed)
        reader, writer = await asyncio.open_connection("127.0.0.1", self.service.port)
        prompt = []
        while self.running:
            if not prompt or generator.random() < 0.25:
                prompt = list(range(256))
            prompt += generator.choices(range(150000), k=48)
            body = json.dumps({"model": "m", "prompt": prompt, "max_tokens": generator.randint(5, 15)}).encode()
            writer.write(
                b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n" % len(body) + body
            )
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if b"content-length: " in head:
                reply = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            else:
                reply = await reader.readuntil(b"\r\n0\r\n\r\n")
            self.requests += 1
            if not head.startswith(b"http/1.1 200"):
                self.failures.append(reply)
        writer.close()

    def watch(self):
        while self.running or self.markers:
            loads, now = active(self.service), time.monotonic()
            mean = sum(loads.values()) / self.size
            for name, joined in list(self.joined.items()):
                if self.running and now - joined < NEW_FOR_SECONDS:
                    self.worst_share = max(self.worst_share, loads.get(name, 0) / mean)
            for marker, since in list(self.markers.items()):
                if not scores(self.service, list(marker)):
                    del self.markers[marker]
                    continue
                self.longest_stale = max(self.longest_stale, now - since)
                assert now - since < STALE_FOR_SECONDS, "a replaced worker still scores"
            time.sleep(0.1)

    def replace_all(self):
        time.sleep(3)
        ways = itertools.cycle(itertools.product((False, True), repeat=2))
        for number, ((name, worker), (kill, same_id)) in enumerate(zip(self.fleet.items(), ways, strict=False)):
            marker = (200000 + number,) * 17
            complete(worker, marker)
            eventually(lambda name=name, marker=marker: scores(self.service, list(marker)) == {name: 16})
            worker.kill() if kill else worker.stop()
            successor = name if same_id else f"new-{number}"
            self.start(successor, worker.port)
            self.joined[successor] = self.markers[marker] = time.monotonic()
        time.sleep(3)

    async def run(self):
        clients = [self.converse(seed) for seed in range(CLIENTS_A_WORKER * self.size)]
        others = asyncio.gather(*clients, asyncio.to_thread(self.watch))
        try:
            await asyncio.to_thread(self.replace_all)
        finally:
            self.running = False
        await others


def main(size):
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Path(folder))
        try:
            rollout = Rollout(stage, size)
            asyncio.run(rollout.run())
            print(
                f"{size} workers replaced during {rollout.requests} requests, of which {len(rollout.failures)} failed"
            )
            print(f"the busiest newcomer had {rollout.worst_share:.2f} times the mean load")
            print(f"no predecessor scored for more than {rollout.longest_stale:.1f} s after its successor started")
            assert not rollout.failures, rollout.failures[:3]
            assert rollout.worst_share <= 2
            await_exact(rollout.service, *rollout.joined)
        finally:
            for process in stage.processes:
                process.kill()


if __name__ == "__main__":
    main(int(sys.argv[1]))
