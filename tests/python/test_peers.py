"""Fetching from a peer: through the public classes, and through the connectors' shared scheduler."""

import contextlib

import kvatlas
import numpy as np
import pytest
from harness import Stage, eventually
from kvatlas import Tier
from kvatlas._offload.groups import CacheGroup
from service_api import await_exact
from toy_engine import BLOCK, FULL, Engine

PROMPT = list(range(10 * BLOCK + 1))


@pytest.fixture(autouse=True)
def fleet_key(monkeypatch):
    monkeypatch.setenv("KVATLAS_FLEET_KEY", "k" * 32)


def make_manager(**options):
    cache = kvatlas.KvCache(blocks=16, layers=2, block_size=BLOCK, inner=8, device=None)
    tiers = kvatlas.TierOptions(**{"host_blocks": 32, "model": "m", "peer_listen": "127.0.0.1:0"} | options)
    return np.from_dlpack(cache), kvatlas.BlockManager(kvatlas.Worker(cache, tiers), block_size=BLOCK)


@pytest.mark.parametrize("tls", [False, True])
def test_a_slot_gets_what_a_peer_has_computed(tls):
    (theirs, source), (ours, manager) = make_manager(), make_manager(peer_tls=tls)
    with source.open(PROMPT, cache_salt="s") as slot:
        assert slot.allocate(len(PROMPT))
        computed = theirs[slot.block_ids] = (
            np.random.default_rng(1).random(theirs[slot.block_ids].shape).astype(theirs.dtype)
        )
        slot.commit(len(PROMPT))

    manager.fetch(kvatlas.local_hashes(PROMPT, BLOCK, cache_salt="s"), source.peer_address, timeout=60)
    with manager.open(PROMPT, cache_salt="s") as slot:
        slot.match()
        assert slot.wait().host_blocks == 10
        assert np.array_equal(ours[slot.block_ids], computed[:10])
    assert "kvatlas_peer_fetched_blocks_total 10" in manager.metrics()


def test_peers_need_an_address_and_a_key():
    with pytest.raises(ValueError, match="peer_listen"):
        make_manager(peer_listen="")[1].fetch([1], "anywhere")
    with pytest.raises(ValueError, match="32 characters"):
        make_manager(fleet_key="short")


@pytest.fixture
def pair(tmp_path):
    """Two engines of two ranks each, and a function that has the router order a prefix from the first to the second."""
    with contextlib.ExitStack() as stack:
        stage = stack.enter_context(contextlib.closing(Stage(tmp_path)))
        broker = stage.nats()
        service = stage.serve("--nats", broker.url)
        settings = {"host_cache_blocks": 64, "peer_listen": "127.0.0.1:0", "nats": broker.url, "model": "m"}
        engines = [stack.enter_context(contextlib.closing(Engine(settings | {"worker": name}))) for name in "ab"]
        await_exact(service, "a", "b")

        def order(tokens, **fields):
            body = {"model_name": "m", "token_ids": tokens} | fields
            eventually(lambda: service.post("/query", body).json["instances"].get("a", {}).get("cpu"))
            reply = service.post("/reservations", body | {"worker_id": "b", "selection_id": "1"})
            assert reply.json["fetched_tokens"] == len(tokens) - 1
            eventually(lambda: engines[1].stats(Tier.HOST).free < 64)

        yield *engines, order


def test_each_rank_of_a_connector_fetches_its_part_on_the_routers_order(pair):
    source, engine, order = pair
    prompt = list(range(30 * BLOCK + 1))
    source.serve(prompt)
    order(prompt)
    assert engine.serve(prompt) == 30 * BLOCK
    assert engine.tiers.statistics()["peer", "fetched"] == 30


@pytest.mark.parametrize(("weights", "blocks"), [(b"same", 30), (b"else", 0)])
def test_an_adapters_blocks_are_used_only_with_the_same_weights(pair, tmp_path, weights, blocks):
    source, engine, order = pair
    prompt = list(range(30 * BLOCK + 1))
    folder = tmp_path / "sql"
    folder.mkdir()
    (folder / "adapter.safetensors").write_bytes(b"same")
    source.serve(prompt, adapter=("sql", str(folder)))
    order(prompt, lora_name="sql")
    (folder / "adapter.safetensors").write_bytes(weights)
    assert engine.serve(prompt, adapter=("sql", str(folder))) == blocks * BLOCK


def test_a_hybrid_model_is_refused_peers():
    with pytest.raises(ValueError, match="hybrid"):
        Engine({"host_cache_blocks": 64, "peer_listen": "127.0.0.1:0"}, groups=(FULL, CacheGroup(1, "state", BLOCK)))
