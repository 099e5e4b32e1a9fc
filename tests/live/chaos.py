"""Three NATS servers, two replicas and eight workers, with each kind of process killed and paused under load."""

import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

from harness import Stage, eventually, free_port
from service_api import active, complete, scores, workers

BLOCK = 16
# Longer than the time after which a worker counts as silent.
FAULT_SECONDS = 7


def make_prompts(generator):
    """A tree of shared prefixes, several times the size of all caches. One token follows the whole blocks."""
    chains = [[]]
    while len(chains) <= 600:
        parent = generator.choice(chains[:40])
        chains.append(parent + [generator.randrange(150000) for _ in range(BLOCK * generator.randint(2, 12))])
    return [[*chain, 0] for chain in chains[1:]]


class Cluster:
    def __init__(self, stage, nats_server):
        ports = [(free_port(), f"nats://127.0.0.1:{free_port()}") for _ in range(3)]
        common = ["-a", "127.0.0.1", "--cluster_name", "chaos", "--routes", ",".join(route for _, route in ports)]
        self.brokers = [
            stage.start(nats_server, "-p", port, "--cluster", route, *common, port=port, scheme="nats")
            for port, route in ports
        ]
        nats = ["--nats", ",".join(broker.url for broker in self.brokers)]
        self.replicas = [stage.serve(*nats, "--health-timeout", 2) for _ in range(2)]
        self.workers = {
            f"w{n}": stage.mock_engine(f"w{n}", *nats, "--no-delay", "--cache-tokens", 4096) for n in range(8)
        }
        self.prompts = make_prompts(random.Random(1))
        self.requests, self.failures = 0, []

    @contextmanager
    def load(self, replicas):
        def send(seed):
            generator = random.Random(seed)
            while not done.wait(0.005):
                try:
                    complete(generator.choice(replicas), generator.choice(self.prompts))
                except Exception as error:
                    self.failures.append(repr(error))
                self.requests += 1

        done = threading.Event()
        clients = [threading.Thread(target=send, args=(self.requests + n,)) for n in range(6)]
        for client in clients:
            client.start()
        try:
            yield
        finally:
            done.set()
            for client in clients:
                client.join()

    def is_settled(self):
        held = {name: worker.post("/flush").json.get("blocks") for name, worker in self.workers.items()}
        for replica in self.replicas:
            ranks = {name: worker["ranks"][0] for name, worker in workers(replica).items()}
            serving = {name: rank for name, rank in ranks.items() if rank["state"] == "exact" and rank["in_service"]}
            if {name: rank["blocks"]["gpu"] for name, rank in serving.items()} != held or any(active(replica).values()):
                return None
        return held

    def check_scores(self):
        """Every scored prefix must hit at its worker, and those prefixes must make up all that the worker holds."""
        for worker in self.workers.values():
            complete(worker, [0])  # Frees a block, so that no probe evicts one.
        held = eventually(self.is_settled, 60)
        # Equal counts can hide a lost batch, which the next heartbeats bring to light.
        time.sleep(3)
        assert eventually(self.is_settled, 60) == held
        blocks, checked = {name: set() for name in self.workers}, 0
        for prompt in self.prompts:
            first, second = (scores(replica, prompt) for replica in self.replicas)
            assert first == second, f"the replicas differ: {first} and {second}"
            for name, score in first.items():
                if tuple(prompt[:score]) not in blocks[name]:
                    usage = complete(self.workers[name], [*prompt[:score], 0]).json["usage"]
                    assert usage["prompt_tokens_details"]["cached_tokens"] == score, f"{name} lacks scored blocks"
                blocks[name].update(tuple(prompt[:end]) for end in range(BLOCK, score + 1, BLOCK))
                checked += 1
        assert {name: len(each) for name, each in blocks.items()} == held, "some held blocks do not score"
        return checked

    def suffer(self, victims, kill):
        with self.load([replica for replica in self.replicas if replica not in victims]):
            time.sleep(1)
            for victim in victims:
                victim.kill() if kill else victim.signal(signal.SIGSTOP)
            time.sleep(FAULT_SECONDS)
            for victim in victims:
                victim.start() if kill else victim.signal(signal.SIGCONT)
            time.sleep(1)


def main(nats_server):
    print(subprocess.check_output([nats_server, "--version"], text=True).strip(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Path(folder))
        try:
            cluster = Cluster(stage, nats_server)
            eventually(cluster.is_settled, 60)
            for kill in (True, False):
                for name, victims in (
                    ("one broker", cluster.brokers[kill : kill + 1]),
                    ("all brokers", cluster.brokers),
                    ("a replica", cluster.replicas[kill : kill + 1]),
                    ("two workers", list(cluster.workers.values())[kill::4]),
                ):
                    cluster.suffer(victims, kill)
                    assert not cluster.failures, f"{len(cluster.failures)} requests failed: {cluster.failures[:3]}"
                    checked = cluster.check_scores()
                    print(f"{'kill -9' if kill else 'pause'} {name}: {checked} scores right", flush=True)
            print(f"{cluster.requests} requests, none failed")
        except BaseException:
            stage.close()
            raise
        for process in stage.processes:
            process.kill()


if __name__ == "__main__":
    main(sys.argv[1])
