"""The rates that workers announce reach the router by every route, and price their lower tiers."""

import pytest
from fake_engine import A, B, C, removed, stored
from harness import eventually
from hybrids import follow
from service_api import attach, await_exact, complete, scores, select, workers


def rates(**tokens_per_s):
    return removed(medium="CPU", kvatlas_rates=tokens_per_s)


@pytest.mark.parametrize("route", ["serve", "relay"])
def test_rates_in_an_engines_own_stream_reach_the_router(stage, engines, route):
    engine = engines()
    worker = follow(stage, engine, route)
    engine.send(stored([1], A), rates(prefill=8000, host=80000.5, later=[1]))
    eventually(lambda: worker.status().get("tokens_per_s") == {"prefill": 8000, "cpu": 80000.5, "disk": 0})
    assert "kvatlas_worker_tokens_per_second{" in worker.service.get("/metrics").body.decode()
    engine.send(rates(prefill="fast", host=float("nan"), disk=-5), rates(prefill=1e300, host=None, disk=5))
    eventually(lambda: worker.status()["tokens_per_s"] == {"prefill": 0, "cpu": 0, "disk": 5})
    assert (worker.score(A), worker.status()["state"], worker.status()["skipped"]) == (4, "exact", {})


def test_a_fast_disk_wins_over_slow_host_memory(stage, engines):
    service = stage.serve()
    host, disk = (attach(service, name, engines()) for name in ("host", "disk"))
    for engine, medium in ((host, "CPU"), (disk, "STORAGE")):
        engine.send(stored([9], C), stored([1, 2], A + B, medium=medium))
    eventually(lambda: len(scores(service, A + B)) == 2)

    def load_costs():
        candidates = select(service, A + B + C, explain=True)["candidates"]
        return {each["worker_id"]: each["terms"]["lower_tiers"] for each in candidates}

    assert load_costs()["disk"] == pytest.approx(4 * load_costs()["host"])
    host.send(rates(prefill=8000, host=10000))
    disk.send(rates(prefill=8000, disk=160000))
    eventually(lambda: load_costs()["host"] == pytest.approx(16 * load_costs()["disk"]))
    assert select(service, A + B + C)["worker_id"] == "disk"


def test_the_mock_engine_announces_its_prefill_rate_and_the_rate_of_its_loads(stage):
    broker = stage.nats()
    service = stage.serve("--nats", broker.url)
    sizes = ["--cache-tokens", 160, "--host-cache-tokens", 1600, "--prefill-rate", 50000]
    engine = stage.mock_engine("w", "--nats", broker.url, *sizes)
    await_exact(service, "w")

    def announced():
        return workers(service)["w"]["ranks"][0]["tokens_per_s"]

    assert announced() == {"prefill": 50000, "cpu": 0, "disk": 0}
    for first in (1000, 2000, 1000):
        complete(engine, list(range(first, first + 140)))
    eventually(lambda: announced()["cpu"] > 0)
    assert announced()["disk"] == 0
