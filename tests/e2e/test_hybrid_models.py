"""A hybrid model hits only where its sliding windows and Mamba states are cached, and its score says so."""

import gzip
import json

import pytest
from fake_engine import CLEARED, A, B, C, D, Watched, removed, stored
from harness import ROOT, eventually
from hybrids import follow, predictions
from service_api import select

FULL = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
WINDOW = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 8}
MAMBA = {"group_idx": 2, "kv_cache_spec_kind": "mamba"}
PROMPT = A + B + C + D
routes = pytest.mark.parametrize("route", ["serve", "relay"])


def offloaded(names, group, medium="CPU"):
    return stored(names, [], block_size=0, medium=medium, group_idx=group["group_idx"])


def until_tiers(worker, *tiers):
    eventually(lambda: worker.tiers(PROMPT) == tiers and worker.status()["state"] == "exact")


@pytest.mark.parametrize(
    ("name", "route"),
    [("window", "serve"), ("mamba", "relay"), ("window-offloaded", "relay"), ("mamba-offloaded", "serve")],
)
def test_every_hit_of_a_recorded_vllm_is_predicted(stage, engines, name, route):
    text = gzip.decompress((ROOT / f"tests/data/engines/vllm-0.36.0-{name}.jsonl.gz").read_bytes())
    engine = engines(replay=False)
    results = predictions(follow(stage, engine, route), engine, map(json.loads, text.splitlines()))
    assert [predicted for _, predicted in results] == [real for real, _ in results]
    assert len(results) > sum(hit > 0 for (_, hit), _ in results) > len(results) / 4
    assert any(hit > on_gpu for (on_gpu, hit), _ in results) == name.endswith("offloaded")


@routes
def test_a_hit_needs_a_whole_window_and_a_state_in_one_tier(stage, engines, route):
    engine = engines()
    worker = follow(stage, engine, route)
    engine.send(
        stored([1, 2, 3, 4], PROMPT, **FULL), stored([1, 2, 3], PROMPT, **WINDOW), stored([2, 3], PROMPT, **MAMBA)
    )
    until_tiers(worker, 12, 12, 12)
    assert select(worker.service, A + B + C)["cached_tokens"] == 8  # the last token is always computed
    assert (worker.status()["blocks"]["gpu"], worker.status()["resume_points"]) == (4, 2)
    engine.send(removed(3, group_idx=2))
    until_tiers(worker, 8, 8, 8)
    engine.send(removed(1, group_idx=0), offloaded([1, 2, 3], FULL), offloaded([2, 3], WINDOW), offloaded([2], MAMBA))
    until_tiers(worker, 0, 0, 0)
    engine.send(offloaded([3], MAMBA))
    until_tiers(worker, 0, 12, 12)
    engine.send(offloaded([4], FULL, "STORAGE"), offloaded([4], WINDOW, "STORAGE"), offloaded([4], MAMBA, "STORAGE"))
    until_tiers(worker, 0, 12, 16)
    engine.send(CLEARED, stored([1], A, **FULL), stored([1], A, **WINDOW), stored([1], A, **MAMBA))
    until_tiers(worker, 4, 12, 16)


def test_a_connector_that_announces_only_full_attention_is_taken_at_its_word(stage, engines):
    engine = engines()
    worker = follow(stage, engine, "serve")
    engine.send(stored([1, 2, 3], A + B + C, **FULL), stored([1], A + B + C, **MAMBA))
    engine.send(offloaded([1, 2, 3], FULL), removed(3, group_idx=1))
    until_tiers(worker, 4, 12, 12)


def test_a_connector_that_was_emptied_with_the_gpu_loses_its_resume_points(stage, engines):
    engine = engines()
    worker = follow(stage, engine, "serve")
    chain = stored([1, 2], A + B, **FULL)
    engine.send(chain, stored([2], A + B, **MAMBA), offloaded([1, 2], FULL), offloaded([2], MAMBA), CLEARED)
    until_tiers(worker, 0, 8, 8)
    engine.send(chain, offloaded([1], MAMBA), offloaded([1, 2], FULL))
    until_tiers(worker, 0, 4, 4)


def test_a_restarted_relay_remembers_the_other_groups(stage, engines):
    engine = engines(buffer_steps=2)
    worker = follow(stage, engine, "relay")
    engine.send(stored([1, 2, 3], A + B + C, **FULL), stored([3], A + B + C, **WINDOW), stored([1], A, **WINDOW))
    for name in range(10, 14):
        engine.send(stored([name], [name] * 4))
    worker.until([13] * 4, 4, "exact")
    assert worker.score(PROMPT) == 4 and worker.relay.stop() == 0
    eventually(lambda: not worker.status())
    worker.relay.start()
    engine.await_subscriber()
    until_tiers(worker, 4, 4, 4)
    engine.send(stored([4], D, parent=3, **FULL), stored([4], D, parent=3, **WINDOW))
    until_tiers(worker, 16, 16, 16)
    engine.send(removed(3, group_idx=0))
    until_tiers(worker, 4, 4, 4)


def test_a_router_that_starts_late_learns_where_a_warm_engine_continued_from(stage, engines):
    engine = engines(replay=False)
    engine.send(stored([1, 2], A + B, **FULL), stored([1, 2], A + B, **WINDOW), lost=True)
    worker = Watched(stage.serve()).register(engine, block_size=4)
    engine.await_subscriber().send(stored([9], [9] * 4, **FULL), stored([9], [9] * 4, **WINDOW))
    worker.until([9] * 4, 4, "partial")
    select(worker.service, A + B + C + [1], "/select_and_reserve")
    engine.send(stored([3], C, parent=2, **WINDOW), stored([3], C, parent=2, **FULL))
    worker.until(PROMPT, 12)
    assert (worker.score(A + B + D), worker.score(A + D)) == (8, 0)
