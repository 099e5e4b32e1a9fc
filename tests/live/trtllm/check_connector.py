"""The TensorRT-LLM connector under a stand-in for its executor, with a real broker and router."""

import os
import random
import resource

import pytest
from executor import BLOCK, BLOCK_BYTES, Executor, Request, llm_args
from fake_engine import Watched
from fake_trtllm import FakeTrtllm
from harness import eventually, kvatlas
from service_api import reserve, warnings

LENGTH, HIT = 330, 320


def prompt(seed):
    return random.Random(seed).choices(range(1000), k=LENGTH)


class Fleet:
    def __init__(self, stage, monkeypatch):
        self.folder, self.patch, self.broker, self.engines = stage.folder, monkeypatch, stage.nats(), []
        self.router = stage.serve("--nats", self.broker.url)
        self.model = self.folder / "model"
        self.model.mkdir()
        (self.model / "config.json").write_text("{}")

    def start(self, name="w", ranks=1, arguments=None, **settings):
        server = FakeTrtllm()
        usual = {"host_cache_blocks": 24, "disk_cache_blocks": 64, "disk_dir": self.folder / name, "disk_filter": 0}
        usual |= {"nats": self.broker.url, "worker": name, "model": "m", "url": server.url, "always_load": 1}
        for setting, value in (usual | settings).items():
            self.patch.setenv(f"KVATLAS_{setting.upper()}", str(value))
        self.engines.append(Executor(llm_args(self.model, ranks, **arguments or {}), server))
        eventually(lambda: Watched(self.router, name).status().get("state") == "exact")
        return self.engines[-1], Watched(self.router, name)


@pytest.fixture
def fleet(stage, monkeypatch):
    made = Fleet(stage, monkeypatch)
    yield made
    for engine in made.engines:
        engine.close()
        engine.server.close()


def store(engine, watched, tokens, **fields):
    assert engine.serve(Request(tokens, **fields)) == [0]
    eventually(lambda: watched.tiers(tokens, cache_salt=fields.get("cache_salt"))[0] == HIT)
    assert engine.scheduler._tiers.offloader.drain(60)


@pytest.mark.parametrize("ranks", [1, 2])
def test_blocks_survive_eviction_a_restart_and_damage_and_the_scores_follow(fleet, ranks):
    engine, watched = fleet.start(ranks=ranks)
    store(engine, watched, prompt(0))
    engine.empty()
    eventually(lambda: watched.tiers(prompt(0)) == (0, HIT, HIT))
    assert engine.serve(Request(prompt(0))) == [HIT]
    for seed in (1, 2, 3):
        store(engine, watched, prompt(seed), cache_salt="s")
    engine.empty()
    eventually(lambda: watched.tiers(prompt(0)) == (0, 0, HIT))
    assert engine.serve(Request(prompt(0)), Request(prompt(1), cache_salt="s"), Request(prompt(2))) == [HIT, HIT, 0]
    assert warnings(fleet.router) == {}

    engine.close()
    engine, watched = fleet.start(ranks=ranks)
    eventually(lambda: watched.tiers(prompt(0)) == (0, 0, HIT))
    with next((fleet.folder / "w").rglob(f"*{ranks - 1}.blocks")).open("r+b") as blocks:
        blocks.seek(4 * BLOCK_BYTES + 100)
        blocks.write(b"damage")
    assert engine.serve(Request(prompt(0)), fails=True) == [4 * BLOCK]
    eventually(lambda: watched.tiers(prompt(0))[2] == 4 * BLOCK)
    assert engine.serve(Request(prompt(3), cache_salt="s"), Request(prompt(0))) == [HIT, 4 * BLOCK]


def test_a_full_file_system_keeps_what_it_has_and_a_full_tier_evicts(fleet):
    engine, watched = fleet.start()
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (15 * BLOCK_BYTES, usual[1]))
    try:
        for seed in range(6):
            store(engine, watched, prompt(seed))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    engine.empty()
    eventually(
        lambda: [watched.tiers(prompt(seed)) for seed in range(3)] == [(0, 0, HIT), (0, 0, 5 * BLOCK), (0, 0, 0)]
    )
    assert engine.serve(*(Request(prompt(seed)) for seed in range(3))) == [HIT, 5 * BLOCK, 0]

    for seed in range(10, 17):
        store(engine, watched, prompt(seed))
    engine.empty()
    eventually(lambda: [watched.tiers(prompt(seed)) for seed in (0, 11)] == [(0, 0, 0), (0, 0, HIT)])
    assert engine.serve(Request(prompt(0)), Request(prompt(11))) == [0, HIT]
    assert os.path.getsize(next((fleet.folder / "w").rglob("*.blocks"))) <= 64 * BLOCK_BYTES


def test_a_hit_may_begin_inside_a_block_or_be_taken_in_part(fleet):
    engine, _ = fleet.start()
    engine.serve(Request(prompt(0), output=1))
    engine.empty()
    assert engine.serve(Request(prompt(0), reused_part=5)) == [HIT]
    engine.empty()
    assert engine.serve(Request(prompt(0) + prompt(1)[:200], takes_at_most=2 * BLOCK)) == [2 * BLOCK]
    engine.empty()
    assert engine.serve(Request(prompt(0) + prompt(1)[:200])) == [512]


def test_nothing_is_stored_of_a_failed_step_or_of_an_adapter(fleet):
    engine, _ = fleet.start()
    engine.serve(Request(prompt(0)), fails=True)
    engine.serve(Request(prompt(1), lora_task_id=0), Request(prompt(2)))
    engine.empty()
    assert engine.serve(Request(prompt(0)), Request(prompt(1)), Request(prompt(2), lora_task_id=0)) == [0, 0, 0]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_prefix_is_fetched_from_a_peer(fleet, ranks):
    peers = {"peer_listen": "127.0.0.1:0", "fleet_key": "k" * 32, "ranks": ranks}
    (source, watched), (worker, _) = (fleet.start(name, **peers) for name in ("source", "worker"))
    store(source, watched, prompt(0))
    eventually(lambda: watched.status()["blocks"]["cpu"] == HIT // BLOCK)
    assert kvatlas("drain", "source", "--url", fleet.router.url).returncode == 0
    assert reserve(fleet.router, prompt(0))["worker_id"] == "worker"
    eventually(lambda: Watched(fleet.router, "worker").tiers(prompt(0))[2])
    assert worker.serve(Request(prompt(0))) == [HIT]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"arguments": {"cache": {"max_attention_window": [128]}}}, "attention windows"),
        ({"arguments": {"cache": {"event_buffer_max_size": 0}}}, "event_buffer_max_size"),
        ({"arguments": {"speculative_config": object()}}, "speculative"),
        ({"arguments": {"pipeline_parallel_size": 2}}, "pipeline"),
        ({"host_cache_blocks": 0}, "KVATLAS_HOST_CACHE_GB"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(fleet, changes, words):
    with pytest.raises(ValueError, match=f"cannot serve this engine: .*{words}"):
        fleet.start(**changes)
