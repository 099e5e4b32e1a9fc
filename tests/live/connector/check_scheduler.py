"""The connector under vLLM's real scheduler, with two ranks. See rig.py."""

import os
import random

import kvatlas.vllm
import pytest
import torch
from harness import eventually
from kvatlas import Tier
from kvatlas.vllm import KvatlasConnector
from rig import BLOCK, BLOCKS, LAYERS, SPEC, Rig, make_cache_config, make_config
from vllm.config import KVEventsConfig, SpeculativeConfig
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.request import RequestStatus

PROMPT = list(range(100, 100 + 6 * BLOCK + 3))
HIT = 6 * BLOCK

FULL = managers.FullAttentionManager.layer_config(SPEC)
WINDOW = managers.SlidingWindowManager.layer_config(SPEC, sliding_window=40)
STATE_SPEC = MambaSpec(block_size=BLOCK, shapes=((100,),), dtypes=(torch.int32,), page_size_padded=SPEC.page_size_bytes)
STATE = managers.MambaManager.layer_config(STATE_SPEC, enable_prefix_caching=True)
LONG_SPEC = AttentionSpec(block_size=2 * BLOCK, num_kv_heads=1, head_size=2, dtype=torch.int32)
HYBRIDS = {
    "window": {"layers": [WINDOW, WINDOW, FULL]},
    "every window": {"layers": [WINDOW, FULL], "retention": None},
    "unequal blocks": {"layers": [WINDOW, managers.FullAttentionManager.layer_config(LONG_SPEC)]},
    "chunks": {"layers": [FULL, managers.ChunkedLocalAttentionManager.layer_config(SPEC, attention_chunk_size=64)]},
    "mamba": {"layers": [STATE, STATE, FULL]},
    "every state": {"layers": [FULL, STATE], "retention": None, "layout": "BLHNC"},
    "window and mamba": {"layers": [FULL, WINDOW, STATE]},
}
hybrids = pytest.mark.parametrize("model", HYBRIDS.values(), ids=HYBRIDS)


@pytest.fixture
def start(tmp_path):
    """Starts an engine in place of the last, on the same disk."""
    running = []

    def start(settings=None, **options):
        if running:
            running.pop().close()
        tiers = {"host_cache_blocks": 40, "disk_cache_blocks": 200, "disk_dir": str(tmp_path), "disk_filter": False}
        running.append(Rig(tiers | (settings or {}), **options))
        return running[0]

    yield start
    for rig in running:
        rig.close()


def assert_nothing_is_held(rig):
    assert not rig.scheduler.requests
    assert rig.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == rig.blocks - 1
    for tier in (Tier.HOST, Tier.DISK):
        assert rig.stats(tier).available == rig.stats(tier).capacity


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_every_layout_comes_back_from_the_host_and_from_disk(start, layout):
    rig = start(layout=layout)
    assert rig.serve(PROMPT) == 0
    rig.wipe_device()
    assert (rig.serve(PROMPT), rig.stats(Tier.HOST).hits) == (HIT, 6)
    rig = start(layout=layout)
    assert (rig.serve(PROMPT), rig.stats(Tier.DISK).hits) == (HIT, 6)


def test_padded_mla_pages_come_back(start):
    spec = MLAAttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=5, dtype=torch.int32, alignment=256)
    layers = [managers.FullAttentionManager.layer_config(spec)]
    assert [start(layers=layers).serve(PROMPT) for _ in range(2)] == [0, HIT]


@hybrids
def test_a_hybrid_comes_back_from_the_host_and_from_disk_but_not_for_another_hybrid(start, model):
    rig = start(**model)
    assert [rig.serve(PROMPT) for _ in range(2)] == [0, HIT]
    rig.wipe_device()
    assert rig.serve(PROMPT) == HIT
    assert start(**model).serve(PROMPT) == HIT
    assert start(**model | {"layers": model["layers"][::-1]}).serve(PROMPT) == 0


@pytest.mark.parametrize("overlap", [False, True])
@hybrids
def test_a_chats_next_turn_resumes_from_the_host_as_far_along_as_on_the_device(start, model, overlap):
    hits = []
    for from_host in (False, True):
        rig = start({"disk_cache_blocks": 0, "host_cache_blocks": 100}, overlap=overlap, **model)
        request = rig.add(PROMPT[:40], max_tokens=70)
        rig.finish()
        if from_host:
            rig.wipe_device()
        hits.append(rig.serve([*request.all_token_ids, 1, 2, 3]))
    assert hits[1] == hits[0] > 0


def test_a_hybrid_that_has_lost_a_shard_starts_again(start, tmp_path):
    start(**HYBRIDS["mamba"]).serve(PROMPT)
    rig = start(**HYBRIDS["mamba"])
    os.truncate(tmp_path / "dp-0" / "rank-1.blocks", 2 * 4096)
    assert rig.serve(PROMPT) == 0
    assert_nothing_is_held(rig)


@pytest.mark.parametrize("right", range(4))
def test_the_keys_of_rejected_draft_tokens_are_never_stored(start, right):
    def speculate(config):
        config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=3, prompt_lookup_max=2)

    rig = start(change=speculate)
    request = rig.add(PROMPT[:3], max_tokens=len(PROMPT) - 3)
    while not request.is_finished():
        rig.step()
        rig.draft(request, right)
    rig.finish()
    rig.wipe_device()
    assert rig.serve(request.all_token_ids) == HIT


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("seed", "model"), list(enumerate(["plain", "plain", *HYBRIDS])))
def test_aborts_and_preemptions_in_any_state_give_right_keys_and_free_every_block(start, overlap, seed, model):
    rig, dice = start(overlap=overlap, **HYBRIDS.get(model, {})), random.Random(seed)
    # With these held back, requests are preempted even if they keep only a window or a state in the other groups.
    held = rig.scheduler.kv_cache_manager.block_pool.get_new_blocks((rig.blocks - BLOCKS) * 3 // 4)
    rig.scheduler.scheduler_reserve_full_isl = False
    rig.scheduler.defer_block_free &= seed != 0
    documents = [[dice.randrange(1000) for _ in range(150)] for _ in range(8)]
    aborted = set()
    for _ in range(500):
        live = [request for request in rig.scheduler.requests.values() if not request.is_finished()]
        if len(live) < 7:
            rig.add(dice.choice(documents)[: dice.randrange(20, 150)], dice.randrange(1, 40))
        for request in live:
            if dice.random() < (0.15 if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS else 0.01):
                aborted.add(request.status)
                rig.abort(request)
        rig.step()
    rig.finish()
    rig.scheduler.kv_cache_manager.block_pool.free_blocks(held)
    assert_nothing_is_held(rig)
    assert {RequestStatus.WAITING, RequestStatus.RUNNING, RequestStatus.WAITING_FOR_REMOTE_KVS} <= aborted
    assert any(request.num_preemptions for request in rig.requests.values())
    assert rig.stats(Tier.HOST).hits and rig.stats(Tier.DISK).hits


def test_a_lookup_that_is_repeated_and_aborted_pins_nothing(start):
    rig = start()
    rig.serve(PROMPT)
    rig.wipe_device()
    request = rig.add(PROMPT)
    for _ in range(3):
        assert rig.connector.get_num_new_matched_tokens(request, 0) == (HIT, False)
    rig.abort(request)
    rig.finish()
    assert_nothing_is_held(rig)
    assert not rig.loads_reported


def test_a_load_is_reported_once_though_its_request_is_aborted(start):
    rig = start()
    rig.serve(PROMPT)
    rig.wipe_device()
    rig.add(PROMPT[:3])  # A request that was alone would load within its step.
    request = rig.add(PROMPT)
    rig.step()
    rig.abort(request)
    rig.finish()
    assert rig.loads_reported == [request.request_id]
    assert_nothing_is_held(rig)


def test_a_shard_that_is_lost_is_recomputed_from_there(start, tmp_path):
    start().serve(PROMPT)
    rig = start()
    os.truncate(tmp_path / "dp-0" / "rank-1.blocks", 2 * 4096)
    assert rig.serve(PROMPT) == 2 * BLOCK
    assert_nothing_is_held(rig)


def image(name, offset=20):
    return {"mm_features": [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(offset, 8))]}


def test_another_adapter_salt_image_or_embedding_is_a_miss(start):
    variants = [
        ({}, 0),
        ({"cache_salt": "a"}, 0),
        ({"cache_salt": "b"}, 0),
        ({"lora_request": LoRARequest("a", 1, "one")}, 0),
        ({"lora_request": LoRARequest("a", 2, "two")}, 0),
        (image("0" * 16 + "-cat"), BLOCK),
        (image("0" * 16 + "-dog"), BLOCK),
        (image("0" * 16 + "-dog", 21), BLOCK),
        ({"prompt_embeds": torch.zeros(len(PROMPT), 2)}, 0),
        ({"prompt_embeds": torch.zeros(len(PROMPT), 2).index_fill(0, torch.tensor(2 * BLOCK), 1)}, 2 * BLOCK),
    ]

    def restart():
        rig = start()
        # The made-up model has no encoder to schedule.
        rig.scheduler._try_schedule_encoder_inputs = lambda _request, _done, new, budget, **_: ([], new, budget, [], [])
        return rig

    rig = restart()
    assert [rig.serve(PROMPT, **options) for options, _ in variants] == [shared for _, shared in variants]
    rig = restart()
    assert [rig.serve(PROMPT, **options) for options, _ in reversed(variants)] == [HIT] * len(variants)


@pytest.mark.parametrize(
    "other",
    [
        {"change": lambda config: setattr(config.model_config, "model", "another")},
        {"change": lambda config: setattr(config.model_config, "revision", "v2")},
        {"change": lambda config: setattr(config.model_config, "dtype", torch.float16)},
        {"change": lambda config: setattr(config.cache_config, "cache_dtype", "fp8")},
        {"layout": "LBHNC"},
    ],
)
def test_another_model_revision_type_or_layout_is_a_miss(start, other):
    start().serve(PROMPT)
    assert start(**other).serve(PROMPT) == 0


def test_a_reset_empties_every_tier_for_good(start):
    rig = start()
    rig.serve(PROMPT)
    assert rig.scheduler.reset_prefix_cache(reset_connector=True)
    assert rig.stats(Tier.HOST).cached == 0
    assert start().serve(PROMPT) == 0


def test_it_works_beside_a_transfer_connector(start, tmp_path):
    peer = {"kv_connector": "PrefillPeer", "kv_connector_module_path": "prefill_peer", "kv_role": "kv_both"}
    rig = start(beside=peer)
    assert rig.serve(PROMPT) == 0
    rig.wipe_device()
    assert rig.serve(PROMPT) == HIT

    # What the other connector brings is offloaded too.
    remote = list(reversed(PROMPT))
    request = rig.add(remote)
    request.kv_transfer_params = {"do_remote_prefill": True}
    rig.step()
    rig._forward(request.request_id, 0, HIT, rig._table(request.request_id))
    rig.finish()
    assert rig.loads_reported.count(request.request_id) == 1
    rig.wipe_device()
    assert rig.serve(remote) == HIT
    assert_nothing_is_held(rig)


def test_the_router_sees_one_exact_source_and_the_broker_may_come_late(start, stage, capfd):
    nats = stage.nats()
    router = stage.serve("--nats", nats.url)
    nats.kill()
    rig = start({"nats": nats.url, "model": "m", "worker": "w", "host_cache_blocks": 4})

    def sees(gpu, cpu, disk):
        def tiers():
            found = router.post("/query", {"model_name": "m", "token_ids": PROMPT}).json.get("instances", {})
            return [found.get("w", {}).get(tier, 0) for tier in ("gpu", "cpu", "disk")]

        eventually(lambda: tiers() == [gpu, cpu, disk])
        eventually(lambda: '"exact"' in router.get("/workers").body.decode())

    rig.serve(PROMPT)
    nats.start()
    sees(HIT, HIT, HIT)
    assert capfd.readouterr().err.count("cannot reach NATS") == 1
    rig.wipe_device()
    rig.finish()
    sees(0, 4 * BLOCK, HIT)
    rig.serve(PROMPT)
    rig.serve(range(2000, 2300))
    sees(4 * BLOCK, 4 * BLOCK, HIT)
    assert rig.scheduler.reset_prefix_cache(reset_connector=True)
    sees(0, 0, 0)


def test_without_a_broker_the_tiers_are_on_vllms_own_stream(start):
    def restart():
        events = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        rig = start({"host_cache_blocks": 6}, change=lambda config: setattr(config, "kv_events_config", events))
        rig.scheduler.kv_event_publisher.publish = lambda batch: seen.extend(batch.events)
        return rig

    def of(kind, medium, field="block_hashes"):
        return [
            x for event in seen if isinstance(event, kind) and event.medium == medium for x in getattr(event, field)
        ]

    seen = []
    rig = restart()
    rig.serve(PROMPT)
    names = of(BlockStored, "GPU")
    for medium in ("CPU", "STORAGE"):
        assert sorted(of(BlockStored, medium)) == sorted(names)
        assert sorted(of(BlockStored, medium, "token_ids")) == PROMPT[:HIT]
    rig.serve(range(2000, 2000 + 2 * BLOCK + 1))
    assert of(BlockRemoved, "CPU") == [names[5], names[4]]

    seen.clear()
    restart().serve(PROMPT)
    assert of(BlockStored, "STORAGE") == names


def test_what_it_cannot_serve_is_refused_with_the_reason():
    def worker(config=None, cache=None):
        config = config or make_config({"host_cache_blocks": 1})
        return KvatlasConnector(config, KVConnectorRole.WORKER, cache or make_cache_config())

    with pytest.raises(ValueError, match="none of its layers has full attention"):
        worker(cache=make_cache_config(layers=[WINDOW]))
    pipelined = make_config({"host_cache_blocks": 1})
    pipelined.parallel_config.world_size = 4
    with pytest.raises(ValueError, match="pipeline"):
        worker(pipelined)
    for shape in ((2, BLOCKS, BLOCK, 2, 4), (BLOCKS, 2, BLOCK, 2)):
        with pytest.raises(ValueError, match="unknown KV layout"):
            worker().register_kv_caches({f"{name}.0": torch.zeros(shape) for name in LAYERS})


def test_a_later_vllm_is_served_until_something_that_the_connector_uses_has_changed(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.99.0")
    assert kvatlas.vllm.KvatlasConnector is KvatlasConnector
    with (
        monkeypatch.context() as later,
        pytest.raises(RuntimeError, match=r"0\.99\.0: .* no longer have finish_forward"),
    ):
        later.delattr(KVConnectorBase_V1, "finish_forward")
        _ = kvatlas.vllm.KvatlasConnector
    with monkeypatch.context() as later, pytest.raises(RuntimeError, match="BlockPool has no get_new_blocks"):
        later.delattr(BlockPool, "get_new_blocks")
        _ = kvatlas.vllm.KvatlasConnector
