"""The logic that all connectors share, under the engine of toy_engine.py, with two ranks and real tiers."""

import json
import os
import random
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from harness import eventually
from kvatlas import Tier
from kvatlas._offload import adapters
from kvatlas._offload.announcements import Announcer
from kvatlas._offload.groups import CacheGroup
from kvatlas._offload.rates import STALE_SECONDS
from toy_engine import BLOCK, FULL, Engine

PROMPT = list(range(100, 100 + 12 * BLOCK + 3))
HIT = 12 * BLOCK
MODELS = {
    "plain": [FULL],
    "window": [CacheGroup(0, "window", BLOCK, 20), CacheGroup(1, "full", BLOCK), CacheGroup(2, "window", BLOCK, 17)],
    "state": [FULL, CacheGroup(1, "state", BLOCK)],
    "chunk": [FULL, CacheGroup(1, "chunk", BLOCK, 40)],
    "two full groups": [FULL, CacheGroup(1, "full", BLOCK)],
    "unequal blocks": [FULL, CacheGroup(1, "window", BLOCK // 2, 10), CacheGroup(2, "state", 2 * BLOCK)],
}
models = pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)


@pytest.fixture
def start(tmp_path):
    """Starts an engine in place of the last, on the same disk."""
    running = []

    def start(groups=(FULL,), blocks=96, overlap=False, listener=None, offers_only_host=False, **settings):
        if running:
            running.pop().close()
        tiers = {"host_cache_blocks": 100, "disk_cache_blocks": 900, "disk_dir": str(tmp_path), "disk_filter": False}
        options = {"listener": listener, "offers_only_host": offers_only_host}
        running.append(Engine(tiers | {"direct_io": False} | settings, groups, blocks, overlap, **options))
        return running[0]

    yield start
    for engine in running:
        engine.close()


def stranger(seed, blocks=12):
    return random.Random(seed).choices(range(1000), k=blocks * BLOCK + 1)


@models
def test_a_prompt_comes_back_from_the_host_and_after_a_restart_from_disk(start, groups):
    engine = start(groups)
    assert [engine.serve(PROMPT) for _ in range(2)] == [0, HIT]
    needed = sum(len(group.needed(0, HIT)) for group in groups)
    assert (engine.stats(Tier.HOST).cached, engine.stats(Tier.HOST).hits) == (needed, needed)
    engine = start(groups)
    assert (engine.serve(PROMPT), engine.stats(Tier.DISK).hits) == (HIT, needed)
    assert (engine.serve(PROMPT), engine.stats(Tier.HOST).hits) == (HIT, needed)
    assert engine.holds_nothing()


@models
def test_only_what_the_device_lacks_is_loaded(start, groups):
    engine = start(groups)
    engine.serve(PROMPT)
    assert engine.serve(PROMPT, on_device=HIT - 2 * BLOCK) == HIT
    assert engine.stats(Tier.HOST).hits == sum(len(group.needed(HIT - 2 * BLOCK, HIT)) for group in groups)


@pytest.mark.parametrize("model", ["window", "state", "unequal blocks"])
def test_a_hybrid_hit_ends_where_every_group_can_resume(start, model):
    engine = start(MODELS[model])
    engine.serve(PROMPT[: 4 * BLOCK + 1])
    assert engine.serve(PROMPT) == 4 * BLOCK
    assert engine.serve([*PROMPT[: 11 * BLOCK], *stranger(0, 2)]) == 4 * BLOCK
    assert engine.serve([*PROMPT, *stranger(0, 2)]) == HIT


def test_a_window_reaches_the_disk_on_its_second_use_like_the_rest(start):
    engine = start(MODELS["window"], disk_filter=True)
    engine.serve(PROMPT)
    assert engine.stats(Tier.DISK).cached == 0
    engine.serve(PROMPT)
    assert start(MODELS["window"]).serve(PROMPT) == HIT


def test_a_state_that_is_cached_only_as_its_request_ends_is_stored(start):
    engine = start(MODELS["state"])
    request = engine.add(PROMPT[:5], output=1000)
    while len(request.all) < 3 * BLOCK + 3:
        engine.step()
    block = request.tables[1][2]
    engine.end(request)
    request.kept[1, 2] = block, engine.uses[block]
    engine.finish()
    assert engine.serve(request.all) == 3 * BLOCK


@pytest.mark.parametrize("overlap", [False, True])
@models
def test_aborts_and_preemptions_in_any_state_give_right_kv_and_free_every_block(start, groups, overlap):
    engine, dice = start(groups, blocks=32 * len(groups), overlap=overlap, host_cache_blocks=40), random.Random(1)
    documents, aborted = [stranger(seed, 8)[: dice.randrange(20, 65)] for seed in range(9)], set()
    for document in documents:
        engine.serve(document)
    for _ in range(300):
        live = [request for request in engine.requests.values() if request.state != "aborted"]
        if len(live) < 7:
            engine.add(dice.choice(documents), output=dice.randrange(1, 30))
        for request in live:
            if dice.random() < (0.2 if request.state == "loading" else 0.01):
                aborted.add(request.state)
                engine.end(request)
            elif request.state == "running" and dice.random() < 0.03:
                engine.preempt(request)
        engine.step()
        if dice.random() < 0.3:
            engine.tiers.offloader.drain(60)
    engine.finish()
    assert engine.holds_nothing() and engine.preemptions and {"running", "loading"} <= aborted
    assert engine.stats(Tier.HOST).hits and engine.stats(Tier.DISK).hits


@pytest.mark.parametrize(("model", "hit"), [("plain", 2 * BLOCK), ("state", 0)])
def test_a_shard_that_is_lost_is_computed_again(start, tmp_path, model, hit):
    start(MODELS[model]).serve(PROMPT)
    engine = start(MODELS[model])
    eventually(lambda: engine.tiers.rates.tokens_per_second()["disk"])
    os.truncate(tmp_path / "dp-0/rank-1.blocks", 2 * 4096)
    assert engine.serve(PROMPT) == hit
    assert engine.holds_nothing() and engine.serve(PROMPT) == HIT


def test_an_engine_that_cannot_survive_a_failed_load_is_offered_only_what_has_reached_the_host(start, tmp_path):
    engine = start()
    engine.serve(stranger(1))
    engine.serve(stranger(2))
    engine = start(offers_only_host=True, always_load=True)
    os.truncate(tmp_path / "dp-0/rank-1.blocks", 15 * 4096)
    requests = [engine.add(stranger(seed)) for seed in (1, 2)]
    engine.finish()
    assert [request.hit for request in requests] == [12 * BLOCK, 3 * BLOCK]
    assert (engine.layer_loads, engine.loads_reported, engine.stats(Tier.DISK).hits) == (1, [], 0)


def test_a_hybrid_hit_that_the_engine_cuts_short_is_not_loaded(start):
    engine = start(MODELS["state"])
    engine.serve(PROMPT)
    admit = engine.scheduler.admit
    engine.scheduler.admit = lambda name, tokens: admit(name, max(tokens - BLOCK, 0))
    assert engine.serve(PROMPT) == 0 and engine.holds_nothing()


def test_a_request_that_is_alone_runs_while_its_layers_arrive_and_others_load_in_the_background(start):
    engine = start()
    engine.serve(PROMPT)
    assert (engine.serve(PROMPT), engine.layer_loads, engine.loads_reported) == (HIT, 1, [])
    engine.add(stranger(0), output=20)
    assert (engine.serve(PROMPT), engine.layer_loads, len(engine.loads_reported)) == (HIT, 1, 1)


def test_a_model_whose_layers_do_not_all_wait_gets_its_whole_load_first(start):
    engine = start()
    engine.announced_layers.pop()
    assert [engine.serve(PROMPT) for _ in range(2)] == [0, HIT]

    engine = start()
    engine.serve(PROMPT)
    engine.announced_layers.pop()
    assert [engine.serve(PROMPT) for _ in range(2)] == [0, HIT]
    assert engine.layer_loads == 2


def test_the_host_blocks_of_a_layer_load_stay_until_its_step_returns(start):
    engine = start(overlap=True)
    engine.serve(PROMPT)
    request = engine.add(PROMPT)
    engine.step()
    engine.end(request)
    assert engine.stats(Tier.HOST).available == 100 - 12
    engine.finish()
    assert engine.holds_nothing()


def time_prefill(engine, seconds_per_token):
    engine.budget, engine.seconds_per_token = 400, seconds_per_token
    engine.serve(stranger(random.random(), 40))
    assert engine.tiers.rates.tokens_per_second()["prefill"] == pytest.approx(1 / seconds_per_token)


def slow_down(engine, tier, seconds_per_token):
    engine.tiers.rates.tokens_per_second()
    engine.tiers.rates.note_load(tier, 10**6, seconds_per_token * BLOCK * 10**6)


@pytest.mark.parametrize(
    ("host", "disk", "always", "hit"),
    [(0.1, 0.5, False, HIT), (0.1, 2, False, 4 * BLOCK), (2, 2, False, 0), (1.2, 0.1, False, HIT), (2, 2, True, HIT)],
)
def test_only_what_is_quicker_to_load_is_loaded(start, host, disk, always, hit):
    start().serve(PROMPT)
    engine = start(always_load=always)
    eventually(lambda: engine.tiers.rates.tokens_per_second()["disk"])
    engine.serve(PROMPT[: 4 * BLOCK + 1])
    time_prefill(engine, 1)
    slow_down(engine, Tier.HOST, host)
    slow_down(engine, Tier.DISK, disk)
    assert engine.serve(PROMPT) == hit
    statistics = engine.tiers.statistics()
    assert statistics["host", "passed_over"] + statistics["disk", "passed_over"] == (HIT - hit) // BLOCK


@pytest.mark.parametrize("tier", [Tier.HOST, Tier.DISK])
def test_a_tier_that_was_slow_is_tried_again(start, tier):
    engine = start(host_cache_blocks=100 if tier == Tier.HOST else 0)
    engine.serve(PROMPT)
    time_prefill(engine, 1)
    eventually(lambda: engine.tiers.rates.tokens_per_second()["disk"])
    slow_down(engine, tier, 2)
    assert [engine.serve(PROMPT) for _ in range(2)] == [0, 0]
    engine.seconds_per_token = 0
    engine.now += STALE_SECONDS
    assert [engine.serve(PROMPT) for _ in range(2)][-1] == HIT


def test_prefill_is_timed_by_position_and_known_after_a_restart(start, tmp_path):
    engine = start(overlap=True)
    rates = engine.tiers.rates
    assert rates.compute_seconds(0, 100) is None
    time_prefill(engine, 0.001)
    for seconds in (3, 3, 50):  # One of these steps stopped to compile something.
        rates.note_prefill(1000, 2160.5, seconds)
    assert rates.compute_seconds(1111, 1210) == pytest.approx(99 * 0.002)
    assert start().tiers.rates.compute_seconds(1111, 1210) == pytest.approx(99 * 0.002)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ('\ufeff{"version": 1,\r\n"prefill": [[100, 0.5]]}\r\n', 5),
        *[
            (text, None)
            for text in ("", "[]", '{"version": 2, "prefill": [[1, 1]]}', '{"version": 1, "prefill": [[1, NaN]]}')
        ],
    ],
)
def test_the_file_of_rates_is_read_or_ignored(start, tmp_path, text, seconds):
    start().serve(PROMPT)
    (tmp_path / "dp-0/rates.json").write_text(text)
    assert start().tiers.rates.compute_seconds(0, 10) == seconds


@pytest.mark.parametrize("model", ["plain", "window"])
def test_a_waiting_requests_blocks_are_read_from_disk_before_its_turn(start, model):
    start(MODELS[model]).serve(PROMPT)
    engine = start(MODELS[model])
    engine.max_running = 0
    request = engine.add(PROMPT)
    engine.step()
    assert engine.tiers.offloader.drain(60)
    engine.max_running = 1
    engine.finish()
    assert (request.hit, engine.stats(Tier.DISK).hits) == (HIT, 0) and engine.holds_nothing()


def test_reading_ahead_takes_a_quarter_of_the_host_tier_at_most(start):
    engine = start()
    for seed in range(5):
        engine.serve(stranger(seed))
    engine = start(host_cache_blocks=80)
    engine.max_running = 0
    requests = [engine.add(stranger(seed)) for seed in range(5)]
    for cached in (12, 24):
        engine.step()
        assert engine.tiers.offloader.drain(60) and engine.stats(Tier.HOST).cached == cached
        engine.end(requests.pop(0))
    engine.max_running = 1
    engine.finish()
    assert [request.hit for request in requests] == [HIT] * 3 and engine.holds_nothing()


def test_a_reset_empties_every_tier_and_what_was_computed_before_it_is_never_stored(start):
    engine = start()
    engine.serve(PROMPT)
    engine.add(stranger(0))
    engine.step()
    waiting = engine.add(stranger(1))
    engine.scheduler.reset()
    engine.finish()
    engine = start()
    assert [engine.serve(tokens) for tokens in (PROMPT, stranger(0), waiting.all[:-1])] == [0, 0, HIT]


def test_two_adapters_of_one_name_do_not_share_blocks_even_after_a_restart(start):
    engine, variants = start(), [None, ("sql", "org/one"), ("sql", "org/two")]
    assert [engine.serve(PROMPT, adapter=adapter) for adapter in variants] == [0, 0, 0]
    engine = start()
    assert [engine.serve(PROMPT, adapter=adapter) for adapter in reversed(variants)] == [HIT] * 3


def test_an_adapter_on_a_dead_mount_delays_no_other_request_and_goes_without_the_tiers(start, monkeypatch, caplog):
    revived, threads = threading.Event(), set()
    monkeypatch.setattr(
        adapters, "weight_files", lambda _: (threads.add(threading.current_thread()), revived.wait(60))[1]
    )
    engine = start()
    stuck, other = engine.add(stranger(0), adapter=("sql", "/mnt/dead")), engine.add(PROMPT)
    eventually(lambda: engine.step() or other.id not in engine.requests)
    assert stuck.state == "waiting"
    engine.now += 3
    engine.finish()
    assert engine.stats(Tier.HOST).cached == 12 and "gave no answer in 2 s" in caplog.text
    revived.set()
    assert [engine.serve(stranger(0), adapter=("sql", "/mnt/dead")) for _ in range(2)] == [0, HIT]
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("host", "disk", "warning"),
    [
        (48, 900, "the host tier holds 48 blocks and the GPU's cache holds 96"),
        (200, 100, "disk_cache_gb more than 2.0 times as large"),
        (97, 98, None),
    ],
)
def test_a_tier_that_is_no_larger_than_the_one_above_gets_a_warning(start, caplog, host, disk, warning):
    start(host_cache_blocks=host, disk_cache_blocks=disk)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_killed_engine_leaves_no_socket(stage, python_env):
    script = "from toy_engine import *; import os; engine = Engine({'host_cache_blocks': 99}); engine.serve(range(20));"
    script += "print(engine.serve(range(20)), engine.placement.leader_address, flush=True); os.kill(os.getpid(), 9)"
    with tempfile.TemporaryDirectory() as folder:  # pytest's own folders are too long for a socket's name.
        paths = [python_env["PYTHONPATH"], Path(__file__).parent, Path(__file__).parents[1] / "e2e"]
        env = os.environ | {"TMPDIR": folder, "PYTHONPATH": os.pathsep.join(map(str, paths))}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120)
        assert (done.returncode, os.listdir(folder)) == (-9, []), done.stderr
        assert done.stdout.startswith(f"16 ipc://{folder}/")


@pytest.mark.parametrize("model", ["window", "state"])
def test_the_router_hears_the_rates_and_where_a_hybrid_can_resume(start, stage, model):
    nats = stage.nats()
    router = stage.serve("--nats", nats.url)
    settings = {"nats": nats.url, "worker": "w", "host_cache_blocks": 60}

    def sees(tokens, cpu, disk):
        def tiers():
            found = router.post("/query", {"model_name": "toy", "token_ids": tokens}).json.get("instances", {})
            return [found.get("w", {}).get(tier, 0) for tier in ("cpu", "disk")]

        eventually(lambda: tiers() == [cpu, disk])

    engine = start(MODELS[model], blocks=160, **settings)
    engine.serve(PROMPT)
    sees(PROMPT, HIT, HIT)
    sees(PROMPT[: HIT - BLOCK], 0, 0)
    time_prefill(engine, 0.125)
    engine.serve(stranger(0))
    sees(PROMPT, 0, HIT)
    eventually(lambda: '"prefill": 8' in json.dumps(router.get("/workers").json))
    start(MODELS[model], **settings)
    sees(PROMPT, 0, HIT)
    sees(PROMPT[: HIT - BLOCK], 0, 0)


def test_an_engines_own_stream_stays_right_for_subscribers_that_forget_on_a_reset_and_for_those_that_do_not(start):
    announcer = Announcer(1000)

    def listener(tracked, blocks, _):
        for block in blocks:
            announcer.describe(tracked.hashes[block], lambda block=block: (tracked.hashes[block], "details"))

    def check(engine, tokens):
        engine.serve(tokens)
        for tier, name, details in announcer.translate(engine.tiers.offloader.take_events()):
            assert ((tier, name) in keeps) == (details is None), "a block was announced twice, or removed twice"
            for view in (keeps, forgets):
                (view.add if details else view.discard)((tier, name))
        return [sum(tier == Tier.HOST for tier, _ in view) for view in (keeps, forgets)], len(keeps)

    keeps, forgets, engine = set(), set(), start(listener=listener, host_cache_blocks=24)
    check(engine, PROMPT)
    assert check(engine, stranger(0)) == ([24, 24], 48)
    forgets.clear()
    announcer.subscribers_forgot()
    assert check(engine, PROMPT) == ([24, 12], 48)
    assert check(engine, stranger(1)) == ([24, 24], 60)
    engine.scheduler.reset()
    assert check(engine, [1]) == ([0, 0], 0)

    check(engine, PROMPT)
    keeps, forgets, announcer = set(), set(), Announcer(1000)
    engine = start(listener=listener)
    assert check(engine, [1]) == ([0, 0], 0)
    assert check(engine, PROMPT) == ([12, 12], 24)
