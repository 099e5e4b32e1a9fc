"""Whole SGLang servers on the CPU, with the kvatlas back end below their host caches, and a router."""

import json
import os
import random
import re
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from fake_engine import Watched, local_endpoint
from harness import BUILD, eventually, free_port, kvatlas, request
from models import write_model
from service_api import await_exact, warnings

PYTHON = Path(os.environ["KVATLAS_SGLANG_PYTHON"])
LENGTH, HIT, BLOCK_BYTES = 600, 592, 32 << 10
WEIGHTS = """import sys, transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_config(config).save_pretrained(sys.argv[1])"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model("llama", tmp_path_factory.mktemp("llama"))
    subprocess.run([PYTHON, "-c", WEIGHTS, folder], check=True)
    return folder


def prompt(seed):
    return random.Random(seed).choices(range(2048), k=LENGTH)


class Server:
    """Its device holds one prompt of LENGTH tokens and a part of another, and its own host cache twice as much."""

    def __init__(self, stage, model, name, *flags, **settings):
        self.port, self.disk, self.copies = free_port(), stage.folder / name, stage.folder
        self.url = f"http://127.0.0.1:{self.port}"
        extra = {"backend_name": "kvatlas", "module_path": "kvatlas.sglang", "class_name": "Store", "interface_v1": 1}
        extra |= {"hicache_storage_pass_prefix_keys": True, "worker": name, "url": self.url}
        extra |= {"disk_dir": str(self.disk), "disk_cache_blocks": 256} | settings
        events = {"publisher": "zmq", "endpoint": f"tcp://*:{free_port()}", "replay_endpoint": local_endpoint()}
        self.process = stage.start(
            *("setsid", PYTHON, Path(__file__).with_name("cpu_server.py"), "--model-path", model, "--port", self.port),
            *("--served-model-name", "m", "--device", "cpu", "--attention-backend", "torch_native", "--page-size", 16),
            *("--sampling-backend", "pytorch", "--max-total-tokens", 1024, "--context-length", 1000),
            *("--enable-cache-report", "--kv-events-config", json.dumps(events), "--enable-hierarchical-cache"),
            *("--hicache-io-backend", "direct", "--hicache-mem-layout", "page_first_direct"),
            *("--hicache-storage-backend", "dynamic", "--hicache-storage-backend-extra-config", json.dumps(extra)),
            *flags,
            env={
                "PYTHONPATH": f"{BUILD}/python:{Path(__file__).parent}",
                "PATH": f"{PYTHON.parent}:{os.environ['PATH']}",
                "KVATLAS_TEST_COPIES": str(self.copies),
                "KVATLAS_FLEET_KEY": "k" * 32,
                **dict.fromkeys(("SGLANG_USE_CPU_ENGINE", "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE"), "1"),
                "GLOO_SOCKET_IFNAME": "lo",
                "SGLANG_NCCL_SO_PATH": "none",
                "SGLANG_CPU_OMP_THREADS_BIND": "0|1" if "--tp-size" in flags else "all",
            },
        )
        self.starts = 1

    def ready(self):
        def is_up():
            assert self.process.child.poll() is None, self.process.log[-4000:]
            return self.process.log.count("fired up") == self.starts

        eventually(is_up, 600)
        return self

    def kill(self):
        os.killpg(self.process.child.pid, signal.SIGKILL)
        self.process.child.wait()

    def start(self):
        self.starts += 1
        self.process.start()
        self.ready()

    def complete(self, tokens, url=None, **fields):
        """Returns the cached tokens and the answer's log probabilities."""
        body = {"model": "m", "prompt": tokens, "max_tokens": 4, "temperature": 0, "logprobs": 1} | fields
        reply = request("POST", f"{url or self.url}/v1/completions", body, timeout=300)
        assert reply.status == 200, reply.body
        details = reply.json["usage"].get("prompt_tokens_details") or {}
        return details.get("cached_tokens", 0), reply.json["choices"][0]["logprobs"]["token_logprobs"]

    def check_loaded_bytes(self, at_least):
        saved, loaded = (set((self.copies / name).read_text().split()) for name in ("saved", "loaded"))
        assert loaded <= saved and len(loaded) >= at_least // 16 * 2 * 2
        (self.copies / "loaded").unlink()


@pytest.fixture
def servers(stage, model):
    broker, started = stage.nats(), []

    def start(name, *flags, **settings):
        started.append(Server(stage, model, name, *flags, nats=broker.url, **settings))
        return started[-1]

    start.router = stage.serve("--nats", broker.url)
    yield start
    for server in started:
        if server.process.child.poll() is None:
            server.kill()


def store(server, watched, tokens, **fields):
    """Returns the answer from the device's own cache, once the prompt is on disk."""
    assert server.complete(tokens, **fields)[0] == 0
    answer = server.complete(tokens, **fields)
    assert answer[0] == HIT
    eventually(lambda: server.complete([1, 2]) and watched.tiers(tokens, **fields) == (HIT, HIT, HIT))
    return answer


def test_pages_survive_eviction_and_a_restart_and_the_scores_follow(servers):
    server, watched = servers("w").ready(), Watched(servers.router)
    await_exact(servers.router, "w")
    plain, salted = store(server, watched, prompt(0)), store(server, watched, prompt(0), cache_salt="s")
    assert server.complete(prompt(0), extra_key="k")[0] == 0
    for seed in (1, 2, 3):
        store(server, watched, prompt(seed))
    assert watched.tiers(prompt(0)) == (0, 0, HIT)
    assert server.complete(prompt(0)) == plain
    server.check_loaded_bytes(HIT)
    assert warnings(servers.router) == {}

    server.kill()
    server.start()
    eventually(lambda: watched.tiers(prompt(0)) == watched.tiers(prompt(0), cache_salt="s") == (0, 0, HIT))
    assert server.complete(prompt(0), cache_salt="t")[0] == 0
    assert server.complete(prompt(0), cache_salt="s") == salted
    server.check_loaded_bytes(HIT)

    for seed in range(10, 17):
        store(server, watched, prompt(seed))
    assert watched.tiers(prompt(0)) == (0, 0, 0) and server.complete(prompt(0))[0] == 0
    assert next(server.disk.rglob("*.blocks")).stat().st_size <= 256 * BLOCK_BYTES


def test_a_damaged_page_and_a_full_file_system_only_shorten_a_hit(servers):
    server, watched = servers("w").ready(), Watched(servers.router)
    _, expected = store(server, watched, prompt(0))
    blocks = next(server.disk.rglob("*.blocks"))
    with blocks.open("r+b") as file:
        file.seek(20 * BLOCK_BYTES + 100)
        file.write(b"damage")
    assert request("POST", f"{server.url}/flush_cache").status == 200
    eventually(lambda: watched.tiers(prompt(0)) == (0, 0, HIT))
    cached, answer = server.complete(prompt(0))
    assert cached == 20 * 16 and answer == pytest.approx(expected, abs=0.05)
    server.check_loaded_bytes(cached)

    scheduler = int(re.findall(r"PID(\d+)\] kvatlas", server.process.log)[0])
    resource.prlimit(scheduler, resource.RLIMIT_FSIZE, (60 * BLOCK_BYTES, resource.RLIM_INFINITY))
    _, expected = server.complete(prompt(1))
    eventually(lambda: server.complete([1, 2]) and blocks.with_suffix(".index").stat().st_size == 61 * 48)
    assert request("POST", f"{server.url}/flush_cache").status == 200
    eventually(lambda: watched.tiers(prompt(1)) == (0, 0, 23 * 16) and watched.tiers(prompt(0)) == (0, 0, HIT))
    assert server.complete(prompt(1)) == (23 * 16, pytest.approx(expected, abs=0.05))
    server.check_loaded_bytes(23 * 16)


def test_a_prefix_is_fetched_from_a_peer(servers):
    peers = {"peer_listen": "127.0.0.1:0", "host_cache_blocks": 128}
    source, worker = [server.ready() for server in [servers(name, **peers) for name in ("source", "worker")]]
    expected = store(source, Watched(servers.router, "source"), prompt(0))
    assert kvatlas("drain", "source", "--url", servers.router.url).returncode == 0
    assert worker.complete(prompt(0), url=servers.router.url) == expected
    worker.check_loaded_bytes(HIT)


def test_two_tensor_parallel_ranks_each_keep_their_share(servers):
    server, watched = servers("w", "--tp-size", 2, "--disable-custom-all-reduce").ready(), Watched(servers.router)
    expected = store(server, watched, prompt(0))
    server.kill()
    server.start()
    eventually(lambda: watched.tiers(prompt(0)) == (0, 0, HIT))
    assert server.complete(prompt(0)) == expected
    server.check_loaded_bytes(2 * HIT)


def test_a_hybrid_model_is_refused_with_the_reason(stage):
    server = Server(stage, write_model("window", stage.folder / "window"), "w", "--load-format", "dummy")
    server.process.child.wait(600)
    assert "the kvatlas back end cannot serve this engine: a hit also needs its pool 'swa'" in server.process.log
